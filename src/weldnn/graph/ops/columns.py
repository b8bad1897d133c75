"""A window's cells as channels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.types import require
from weldnn.graph.window import Window

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


@dataclass(frozen=True)
class Columns(Composite):
    """Im2col: what each tap of a window sees, as channels."""

    window: Window

    def expand(self, b: Tracer, x: Value) -> Value:
        w = self.window.resolve(x.shape[2:])
        output, taps = w.output(x.shape[2:]), [b.pad(x, [(0, 0), (0, 0), *w.pads])]
        require(w.taps <= 4096, f"a window of {w.size} has too many cells")
        for axis, (k, d, s, n) in enumerate(zip(w.size, w.dilations, w.strides, output, strict=True), 2):
            taps = [b.slice(y, axis, t * d, t * d + (n - 1) * s + 1, s) for y in taps for t in range(k)]
        stacked = b.concat([b.reshape(y, (*x.shape[:2], 1, *output)) for y in taps], 2)
        return b.flatten(stacked, 1, 2)
