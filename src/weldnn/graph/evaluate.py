"""Running a concrete graph by each operator's NumPy meaning: the `cpu` device, and the reference for the others."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from weldnn.errors import InputError
from weldnn.graph.core import Graph, Value
from weldnn.graph.op import Primitive, as_tuple
from weldnn.graph.types import Array, Unsupported


def evaluate(
    graph: Graph,
    feeds: Mapping[str, Array],
    floats: DTypeLike = np.float32,
    observe: Callable[[Value, Array], Array] | None = None,
) -> dict[str, Array]:
    """The outputs, with every float computed in `floats` or, if that is wider, its own type.

    `observe` sees each input, constant and result, and what it returns is used in its place.
    """

    def admit(value: Value, array: Array) -> Array:
        array = np.asarray(array, np.promote_types(value.dtype, floats) if value.dtype.kind == "f" else value.dtype)
        return observe(value, array) if observe else array

    def read(value: Value) -> Array:
        return admit(value, value.constant.array) if value.constant else live[value]

    last_reader = {value: node for node in graph.nodes for value in (*node.outputs, *node.inputs)}
    kept = set(graph.outputs.values())
    with np.errstate(all="ignore"):
        live = {value: admit(value, feeds[name]) for name, value in graph.inputs.items()}
        for node in graph.nodes:
            assert isinstance(node.op, Primitive)
            try:
                results = as_tuple(node.op.reference(*map(read, node.inputs)))
            except Unsupported as reason:
                raise InputError(f"{node.describe()}: {reason}") from None
            live.update((value, admit(value, result)) for value, result in zip(node.outputs, results, strict=True))
            for value in (*node.inputs, *node.outputs):
                if last_reader[value] is node and value not in kept:
                    live.pop(value, None)
        return {name: read(value) for name, value in graph.outputs.items()}
