"""Lists of tensors."""

from weldnn.formats.onnx.ops.common import number, sizes_in
from weldnn.formats.onnx.ops.indexing import gather
from weldnn.formats.onnx.ops.shapes import split_into
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.ops.sequence import TensorList, appended, are_alike, items_of, joined, whole
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, DType, normalize_axis, require


@converts("SequenceEmpty")
def empty(b: Tracer, *, dtype: DType = FLOAT32) -> Value:
    return TensorList(b)


@converts("SequenceConstruct")
def construct(b: Tracer, *items: Value) -> Value:
    return TensorList(b, items)


@converts("SequenceLength", lists=True)
def length(b: Tracer, x: Value) -> Value:
    stacked = whole(x).stacked
    return b.constant(stacked.shape[0] if stacked else len(whole(x).listed), INT64)


def _position(b: Tracer, position: Value | None, count: int, last: int) -> int:
    at = int(number(b, position, -1))
    require(-count <= at <= last, f"position {at} is outside a sequence of {count}")
    return at + count if at < 0 else at


@converts("SequenceInsert", lists=True)
def insert(b: Tracer, x: Value, item: Value, position: Value | None = None) -> Value:
    if position is None:
        return appended(b, x, item)
    items = items_of(b, x)
    items.insert(_position(b, position, len(items), len(items)), item)
    return TensorList(b, items)


@converts("SequenceErase", lists=True)
def erase(b: Tracer, x: Value, position: Value | None = None) -> Value:
    items = items_of(b, x)
    del items[_position(b, position, len(items), len(items) - 1)]
    return TensorList(b, items)


@converts("SequenceAt", lists=True)
def at(b: Tracer, x: Value, position: Value) -> Value:
    items = whole(x).listed
    if whole(x).stacked or (items and not position.constant and are_alike(items)):
        return gather(b, joined(b, x, 0, new_axis=True), b.reshape(position, ()))
    return items[_position(b, position, len(items), len(items) - 1)]


@converts("ConcatFromSequence", lists=True)
def concat(b: Tracer, x: Value, *, axis: int, new_axis: bool = False) -> Value:
    return joined(b, x, axis, new_axis)


@converts("SplitToSequence")
def split(b: Tracer, x: Value, parts: Value | None = None, *, axis: int = 0, keepdims: bool = True) -> Value:
    axis = normalize_axis(axis, x.rank)
    if parts is not None and parts.rank:
        return TensorList(b, split_into(b, x, sizes_in(b, parts), axis))
    size = int(number(b, parts, 1))
    require(size > 0, f"the parts' size must be positive, not {size}")
    if size > 1:
        return TensorList(b, [b.slice(x, axis, start, start + size) for start in range(0, x.shape[axis], size)])
    rows = b.transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))
    if keepdims or parts is not None:
        rows = b.reshape(rows, (*rows.shape[: axis + 1], 1, *rows.shape[axis + 1 :]))
    return TensorList(b, stacked=rows)


# An optional that holds something is that thing. Only an input that is left out is empty.
converts("Optional", "OptionalGetElement", lists=True)(lambda b, x: x)
converts("OptionalHasElement", lists=True)(lambda b, x=None: b.constant(x is not None))
