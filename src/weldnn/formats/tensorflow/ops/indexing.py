"""Gathers, scatters, and work along whole axes."""

import math
from typing import Literal

from weldnn.formats.onnx.ops import indexing as onnx
from weldnn.formats.onnx.ops.common import full, positions, stack
from weldnn.formats.onnx.ops.reductions import cumulative_sum
from weldnn.formats.tensorflow.ops.shapes import IndexType
from weldnn.formats.tensorflow.table import converts, integer, integers
from weldnn.graph.core import Value
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT64, normalize_axis, require

converts("GatherNd")(lambda b, x, indices: onnx.gather_nd(b, x, indices))
converts("TensorScatterUpdate")(lambda b, x, indices, updates: onnx.scatter_nd(b, x, indices, updates))
converts("Where")(lambda b, x: stack(b, onnx.coordinates(b, onnx.true_positions(b, x), x.shape), 1))
converts("LogSoftmax")(lambda b, x: b.apply(Softmax((-1,), log=True), x))


@converts("Gather", "GatherV2")
def gather(b: Tracer, x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0) -> Value:
    along = normalize_axis(integer(b, axis) if axis else 0, x.rank)
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if not shared:
        return onnx.gather(b, x, indices, axis=along)
    require(0 < shared <= min(along, indices.rank), f"batch_dims {batch_dims} does not suit axis {along}")
    rest = indices.shape[shared:]
    picks = (*indices.shape[:shared], *(math.prod(rest) if i == along else 1 for i in range(shared, x.rank)))
    y = b.apply(Gather(along), x, b.reshape(indices, picks))
    return b.reshape(y, (*x.shape[:along], *rest, *x.shape[along + 1 :]))


@converts("ScatterNd")
def scatter_nd(b: Tracer, indices: Value, updates: Value, shape: Value) -> Value:
    return onnx.scatter_nd(b, full(b, integers(b, shape), 0, updates.dtype), indices, updates, reduction="add")


@converts("OneHot")
def one_hot(b: Tracer, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    axis, count = normalize_axis(axis, indices.rank + 1), integer(b, depth)
    require(0 <= count <= 1 << 24, f"the depth cannot be {count}")
    picks = stack(b, [b.cast(indices, INT64)], axis)
    return b.map("where", b.map("equal", picks, positions(b, count, axis, picks.rank)), on, off)


@converts("Softmax")
def softmax(b: Tracer, x: Value, *, axis: int = -1, beta: float = 1.0) -> Value:
    """`axis` is of OpenCV's text graphs, and `beta` is TensorFlow Lite's."""
    return b.softmax(x if beta == 1 else x * beta, axis)


@converts("Cumsum")
def cumsum(b: Tracer, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return cumulative_sum(b, x, axis, exclusive=exclusive, reverse=reverse)


def _enter_reduction(op_type: str, kind: Literal["sum", "mean", "max", "min", "prod"]) -> None:
    @converts(op_type)
    def reduce(b: Tracer, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
        chosen = {normalize_axis(axis, x.rank) for axis in integers(b, axes)}
        if kind == "mean" and x.dtype.kind != "f":
            return b.reduce(x, "sum", chosen, keep_dims) / math.prod(x.shape[axis] for axis in chosen)
        return b.reduce(x, kind, chosen, keep_dims) if chosen else x


def _enter_search(op_type: str) -> None:
    @converts(op_type)
    def search(b: Tracer, x: Value, axis: Value, *, output_type: IndexType = "int64") -> Value:
        return b.cast(b.reduce(x, op_type.lower(), [integer(b, axis)], keepdims=False), output_type)


_enter_reduction("Sum", "sum")
_enter_reduction("Mean", "mean")
_enter_reduction("Prod", "prod")
_enter_reduction("Max", "max")
_enter_reduction("Any", "max")
_enter_reduction("Min", "min")
_enter_reduction("All", "min")
_enter_search("ArgMax")
_enter_search("ArgMin")
