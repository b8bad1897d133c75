"""Rewrites that give scatters and running sums the form that their kernels take."""

from weldnn.graph.activations import clip
from weldnn.graph.core import Value
from weldnn.graph.ops.detection import TopK
from weldnn.graph.ops.index import CumSum, Scatter, SortedScatter
from weldnn.graph.ops.shape import Expand
from weldnn.graph.types import FLOAT32, INT32, INT64
from weldnn.passes.rewrite import Rewriter

LONGEST_SUM = 8192
"""One program goes along a running sum, so a longer one is cut into pieces."""
_PIECE = 1024


def sorted_scatter(b: Rewriter, op: Scatter, inputs: tuple[Value, ...]) -> Value | None:
    """Constant indices, which assigning to a slice exports as, are sorted while planning."""
    return _scatter(b, op, *inputs)


def _scatter(b: Rewriter, op: Scatter, x: Value, indices: Value, updates: Value) -> Value:
    if updates.type.size == 0 or x.type.size == 0:
        return x
    for axis, reach in enumerate(updates.shape):
        if axis != op.axis and reach < x.shape[axis]:
            reached = _scatter(b, op, b.slice(x, axis, 0, reach), indices, updates)
            return b.concat([reached, b.slice(x, axis, reach, None)], axis)
    size, picks = x.shape[op.axis], updates.shape[op.axis]
    at = b.cast(indices, INT64)
    at = b.map("where", at < 0, at + size if indices.dtype.kind == "i" else size, at)
    if size < (1 << 31) - 1:  # Narrow keys sort faster. What is outside the axis stays outside.
        at = b.cast(clip(at, -1, size), INT32)
    at = b.apply(Expand(tuple(picks if axis == op.axis else 1 for axis in range(x.rank))), at)
    ordered, sources = b.apply_many(TopK(op.axis, picks, largest=False), [at], 2)
    return b.apply(SortedScatter(op.axis, op.combine), x, ordered, sources, updates)


def long_running_sum(b: Rewriter, op: CumSum, inputs: tuple[Value, ...]) -> Value | None:
    """Each piece is summed on its own, and then gets the total of those before it."""
    if inputs[0].shape[op.axis] <= LONGEST_SUM:
        return None
    axis, (x,) = op.axis, inputs
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]

    def padded(value: Value, pads: tuple[int, int]) -> Value:
        return b.pad(value, [pads if other == axis else (0, 0) for other in range(value.rank)])

    wide = b.cast(x, FLOAT32) if x.dtype.kind == "f" else x
    pieces = b.reshape(padded(wide, (0, -length % _PIECE)), (*before, -1, _PIECE, *after))
    within = b.apply(CumSum(axis + 1), pieces)
    totals = b.apply(CumSum(axis), b.slice(within, axis + 1, -1, None))
    y = b.cast(within + padded(b.slice(totals, axis, 0, -1), (1, 0)), x.dtype)
    return b.slice(b.reshape(y, (*before, -1, *after)), axis, 0, length)


RULES = (sorted_scatter, long_running_sum)
