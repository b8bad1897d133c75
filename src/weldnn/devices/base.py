"""What a device offers to `Net`."""

import os
from collections.abc import Mapping
from typing import Protocol

from weldnn.graph.core import Graph
from weldnn.graph.types import Array

Timings = list[tuple[tuple[str, ...], float]]
"""For each step of a program, the layers that it computes and its seconds."""


def isolating() -> bool:
    """A test mode: each tensor has its own allocation, filled with NaN, in place of its part of the arena."""
    return os.environ.get("WELDNN_ISOLATE") == "1"


class Program(Protocol):
    """A concrete graph made ready to run. One thread uses it at a time."""

    @property
    def nbytes(self) -> int:
        """About how much memory it has added to that of the network's earlier programs."""

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]: ...

    def profile(self, feeds: Mapping[str, Array]) -> Timings: ...

    def close(self) -> None: ...


class Device(Protocol):
    name: str

    def prepare(self, graph: Graph, tune: bool) -> Program: ...
