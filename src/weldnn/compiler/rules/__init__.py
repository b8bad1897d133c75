"""For each primitive, the rule that turns it into tasks. Importing a module registers its rules."""

import importlib
import pkgutil

from weldnn.compiler import lowering
from weldnn.compiler.rules import along_axes, movement, pooling, products  # noqa: F401
from weldnn.graph.op import Op


def takes_epilogue(op: Op) -> bool:
    """Declaring kernels takes time, so those that most networks do without are imported when an operator is missed."""
    if type(op) not in lowering.RULES:
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
    return type(op) in lowering.WITH_EPILOGUE
