"""What a caller chooses about how a graph is computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from weldnn.errors import InputError
from weldnn.graph.core import Graph, suggestion

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    keep_fp32: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision {self.precision!r} is none of {', '.join(PRECISIONS)}")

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
