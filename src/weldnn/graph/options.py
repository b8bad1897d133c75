"""What a caller chooses about how a graph is computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from weldnn.errors import InputError
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.scales import Scales

EIGHT_BITS = ("int8", "fp8")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", *EIGHT_BITS)


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    keep_fp32: frozenset[str] = frozenset()
    scales: Scales | None = None
    """In an 8-bit precision, what calibration has found."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision {self.precision!r} is none of {', '.join(PRECISIONS)}")

    @property
    def float_precision(self) -> str:
        """The precision of whatever is not in 8 bits."""
        return "fp16" if self.precision in EIGHT_BITS else self.precision

    def in_precision(self, precision: str | None) -> Self:
        """In another precision, if one is given. Scales are for one precision only."""
        return self if precision in (None, self.precision) else replace(self, precision=precision or "", scales=None)

    def keeping(self, graph: Graph, names: Sequence[str]) -> Self:
        """With the nodes that these layers or tensors stand for kept in float32 too."""
        if not names:
            return self
        known = {
            name: value.node.names if value.node else () for name, value in (graph.tensors | graph.outputs).items()
        }
        known |= {name: (name,) for node in graph.nodes for name in node.names}
        for name in names:
            if name not in known:
                raise InputError(f"keep_fp32: the model has no layer or tensor named {name!r}{suggestion(name, known)}")
        return replace(self, keep_fp32=self.keep_fp32.union(*(known[name] for name in names)))
