"""Each primitive on tensors with counts among their sizes, in terms of primitives at the capacities.

What lies past a count is arbitrary. It may not reach a result, and it may not cause a fault.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from weldnn.graph import counts
from weldnn.graph.activations import clip
from weldnn.graph.core import Value
from weldnn.graph.counts import Count, Size, Undecided, capacity, counts_in, maximum, minimum, same
from weldnn.graph.op import Primitive
from weldnn.graph.ops.conv import Conv, ConvTranspose, MatMul
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import CumSum, Gather, Scatter, TruePositions
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.reduce import Normalize, Reduce, Softmax, neutral
from weldnn.graph.ops.regions import FromBoxes
from weldnn.graph.ops.resample import Interpolate, Take
from weldnn.graph.ops.shape import Concat, Expand, Pad, Repeat, Reshape, Slice, Transpose
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT64, normalize_axis, require

MISMATCH = "the sizes that the data gave its inputs do not suit each other"


class Padded(NamedTuple):
    value: Value
    shape: tuple[Size, ...]

    @property
    def counted(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if isinstance(size, Count)]


RULES: dict[type, Callable[..., Any]] = {}


def _rule(*kinds: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def apply(b: Tracer, op: Primitive, inputs: Sequence[Padded]) -> list[Padded]:
    rule = next((RULES[kind] for kind in type(op).__mro__ if kind in RULES), None)
    if not rule:
        raise Undecided
    bound = op if isinstance(op, Reshape) else op.bind([x.value.type for x in inputs])
    results = rule(b, bound, *inputs)
    return [at_capacity(b, y) for y in ([results] if isinstance(results, Padded) else results)]


def at_capacity(b: Tracer, x: Padded) -> Padded:
    """Each axis is as long as its size can be, so that axes of one size are of one length."""
    value = x.value
    for axis, room in enumerate(map(capacity, x.shape)):
        value = _resized(b, value, axis, room)
    return Padded(value, tuple(x.shape))


def scalar(b: Tracer, size: Size) -> Value:
    return size.value if isinstance(size, Count) else b.constant(size, INT64)


def _resized(b: Tracer, value: Value, axis: int, length: int) -> Value:
    if (more := length - value.shape[axis]) <= 0:
        return b.slice(value, axis, 0, length) if more else value
    return b.pad(value, [(0, more * (other == axis)) for other in range(value.rank)])


def _with(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _positions(b: Tracer, size: Size, axis: int, rank: int) -> Value:
    if (length := capacity(size)) > counts.MOST_PADDED and isinstance(size, Count):
        raise counts.Unbounded
    return b.reshape(b.constant(np.arange(length)), _with((1,) * rank, axis, length))


def filled(b: Tracer, x: Padded, axes: Iterable[int], fill: float | Value) -> Value:
    """With a number past the counts of these axes."""
    counted = sorted(set(axes).intersection(x.counted))
    within = [_positions(b, x.shape[axis], axis, len(x.shape)) < x.shape[axis].value for axis in counted]
    if not within:
        return x.value
    return b.map("where", functools.reduce(functools.partial(b.map, "bit_and"), within), x.value, fill)


def _picked(b: Tracer, value: Value, axis: int, index: Value, valid: Value | None = None) -> Value:
    """`index` may be anything past the result's count. Where `valid` does not hold, the run fails."""
    value = _resized(b, value, axis, max(value.shape[axis], 1))
    index = clip(index, 0, value.shape[axis] - 1)
    return b.apply(Gather(axis, MISMATCH), value, b.map("where", valid, index, value.shape[axis]) if valid else index)


def _conformed(b: Tracer, x: Padded, axis: int, size: Size, broadcasts: bool = False) -> Padded:
    """With a size that its own must turn out to be or, if it broadcasts, 1."""
    if same(own := x.shape[axis], size):
        return x
    require(counts.may_equal([own], [size]) or (broadcasts and counts.may_equal([own], [1])), MISMATCH)
    if b.assumes:
        b.assume_equal(own, size)
        return Padded(_resized(b, x.value, axis, capacity(size)), _with(x.shape, axis, size))
    index, n = _positions(b, size, axis, len(x.shape)), scalar(b, own)
    valid = b.map("equal", n, scalar(b, size))
    if broadcasts:
        index, valid = b.map("min", index, n - 1), b.map("bit_or", valid, b.map("equal", n, 1))
    return Padded(_picked(b, x.value, axis, index, valid), _with(x.shape, axis, size))


def _common(b: Tracer, sizes: Iterable[Size], broadcasts: bool) -> Size:
    sizes = [size for size in sizes if not (broadcasts and same(size, 1))] or [1]
    if fixed := [size for size in sizes if not isinstance(size, Count)]:
        return fixed[0]
    if not broadcasts or b.assumes:
        return sizes[0]
    return functools.reduce(lambda m, n: m if same(m, n) else counts.choose("equal", m, 1, n, m), sizes)


def _aligned(
    b: Tracer, xs: Sequence[Padded], apart: Iterable[int] = (), broadcasts: bool = True
) -> tuple[list[Padded], tuple[Size, ...]]:
    """With one rank and, but for the axes that stay apart, one size or 1 on each axis; and those sizes."""
    rank, shape = max(len(x.shape) for x in xs), []
    ones = [(1,) * (rank - len(x.shape)) for x in xs]
    xs = [Padded(b.reshape(x.value, more + x.value.shape), more + x.shape) for x, more in zip(xs, ones, strict=True)]
    apart = {axis % rank for axis in apart}
    for axis in range(rank):
        shape.append(size := 1 if axis in apart else _common(b, (x.shape[axis] for x in xs), broadcasts))
        if axis not in apart:
            xs = [x if broadcasts and same(x.shape[axis], 1) else _conformed(b, x, axis, size, broadcasts) for x in xs]
    return list(xs), tuple(shape)


@_rule(Map, Cast, Quantize, Dequantize)
def _pointwise(b: Tracer, op: Primitive, *inputs: Padded) -> Padded:
    xs, shape = _aligned(b, inputs)
    return Padded(b.apply(op, *(x.value if own.shape else own.value for x, own in zip(xs, inputs, strict=True))), shape)


@_rule(Transpose)
def _transpose(b: Tracer, op: Transpose, x: Padded) -> Padded:
    return Padded(b.apply(op, x.value), tuple(x.shape[axis] for axis in op.order))


@_rule(Expand)
def _expand(b: Tracer, op: Expand, x: Padded) -> Padded:
    rank = max(len(x.shape), len(op.shape))
    own, wanted = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (x.shape, op.shape))
    x = Padded(b.reshape(x.value, (1,) * (rank - len(x.shape)) + x.value.shape), own)
    shape = tuple(_common(b, sizes, broadcasts=True) for sizes in zip(own, wanted, strict=True))
    for axis, size in enumerate(shape):
        x = x if same(own[axis], 1) else _conformed(b, x, axis, size, broadcasts=True)
    return Padded(b.apply(Expand(tuple(map(capacity, shape))), x.value), shape)


def _runs(shape: Sequence[Size]) -> list[Size]:
    """The sizes of the runs of axes, each from one count to the next. Within a run, what is in use comes first."""
    cuts = [0, *(axis for axis, size in enumerate(shape) if isinstance(size, Count)), len(shape)]
    return [math.prod(shape[start:end]) for start, end in itertools.pairwise(cuts)]


def _quotient(factors: Sequence[Size], divisors: Sequence[Size]) -> Size:
    left, others = list(factors), []
    for n in divisors:
        if (index := next((i for i, m in enumerate(left) if same(m, n) and counts.at_most(1, n)), None)) is None:
            others.append(n)
        else:
            del left[index]
    exact = counts.divided(math.prod(left), math.prod(others))
    return math.prod(left) // math.prod(others) if exact is None else exact


@_rule(Reshape)
def _reshape(b: Tracer, op: Reshape, x: Padded) -> Padded:
    size, given = math.prod(x.shape), [n for n in op.shape if not same(n, -1)]
    require(all(n >= 0 for n in given) and len(op.shape) <= len(given) + 1, f"cannot reshape to {op.shape}")
    if len(given) < len(op.shape):
        rest = _quotient(x.shape, given)
    shape = tuple(rest if same(n, -1) else n for n in op.shape)
    old, new, room = _runs(x.shape), _runs(shape), tuple(map(capacity, shape))
    if len(old) == len(new) and all(map(same, old, new)):
        return Padded(b.reshape(x.value, room), shape)
    require(counts.may_equal([size], [math.prod(shape)]), f"cannot reshape {x.shape} to {shape}")
    flat, index, pitch = b.constant(0, INT64), b.constant(0, INT64), 1
    for axis, n in enumerate(shape):
        flat = flat * scalar(b, n) + _positions(b, n, axis, len(shape))
    for run in reversed(old[1:]):
        outer = flat / scalar(b, maximum(run, 1))
        flat, index, pitch = outer, index + (flat - outer * scalar(b, run)) * pitch, pitch * capacity(run)
    if b.assumes:
        b.assume_equal(size, math.prod(shape))
    valid = None if b.assumes else b.map("equal", scalar(b, size), scalar(b, math.prod(shape)))
    index = b.reshape(index + flat * pitch, (-1,))
    return Padded(b.reshape(_picked(b, b.reshape(x.value, (x.value.type.size,)), 0, index, valid), room), shape)


@_rule(Slice)
def _slice(b: Tracer, op: Slice, x: Padded) -> Padded:
    n, axis, step = x.shape[op.axis], op.axis, op.step
    if not counts_in((n, op.start, op.stop)):
        return Padded(y := b.apply(op, x.value), _with(x.shape, axis, y.shape[axis]))
    if step < 0 and (op.start is not None or op.stop is not None):
        raise Undecided

    def within(at: Size) -> Size:
        return minimum(maximum(counts.choose("less", at, 0, at + n, at), 0), n)

    start, stop = 0 if op.start is None else within(op.start), n if op.stop is None else within(op.stop)
    length = (maximum(stop - start, 0) + abs(step) - 1) // abs(step)
    if step > 0 and not isinstance(start, Count):
        return Padded(b.slice(x.value, axis, start, None, step), _with(x.shape, axis, length))
    index = _positions(b, length, axis, len(x.shape)) * step + scalar(b, start if step > 0 else n - 1)
    return Padded(_picked(b, x.value, axis, index), _with(x.shape, axis, length))


@_rule(Concat)
def _concat(b: Tracer, op: Concat, *parts: Padded) -> Padded:
    require(len({len(x.shape) for x in parts}) == 1, "the inputs must have one rank")
    xs, shape = _aligned(b, parts, [op.axis], broadcasts=False)
    sizes, y = [x.shape[op.axis] for x in xs], b.concat([x.value for x in xs], op.axis)
    if counts_in(sizes[:-1]):
        # Each position moves on by the padding of the parts that end at or before it.
        rank, index = len(shape) + 1, _positions(b, sum(sizes), op.axis, len(shape) + 1)
        lengths = b.concat([b.reshape(scalar(b, size), (1,) * rank) for size in sizes[:-1]], -1)
        gaps = b.constant([capacity(size) for size in sizes[:-1]], INT64) - lengths
        index += b.reduce(b.map("where", index >= b.apply(CumSum(-1), lengths), gaps, 0), "sum", [-1])
        y = _picked(b, y, op.axis, b.reshape(index, index.shape[:-1]))
    return Padded(y, _with(shape, op.axis, sum(sizes)))


@_rule(Pad)
def _pad(b: Tracer, op: Pad, x: Padded) -> Padded:
    require(len(op.pads) == len(x.shape) and all(n >= 0 for pair in op.pads for n in pair), "the pads do not suit")
    moving = [
        a for a, pair in enumerate(op.pads) if counts_in((x.shape[a], *pair)) and not all(same(n, 0) for n in pair)
    ]
    if moving and op.mode != "constant":
        raise Undecided
    pads = tuple((0, 0) if axis in moving else pair for axis, pair in enumerate(op.pads))
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, pads, strict=True))
    x, fill = Padded(b.apply(replace(op, pads=pads), x.value), shape), Padded(b.constant(op.value, x.value.dtype), ())
    for axis in moving:
        before, after = (_expand(b, Expand(_with(x.shape, axis, n)), fill) for n in op.pads[axis])
        x = at_capacity(b, _concat(b, Concat(axis), *(y for y in (before, x, after) if not same(y.shape[axis], 0))))
    return x


def _index(b: Tracer, indices: Padded, n: Size, outside: int, unused: int) -> Value:
    """Indices into an axis of size n, none from its end. Those that are outside it, or not in use, become these."""
    at, size = b.cast(indices.value, INT64), scalar(b, n)
    at = b.map("where", at < 0, at + size, at)
    at = b.map("where", b.map("bit_and", at >= 0, at < size), at, outside)
    return filled(b, indices._replace(value=at), indices.counted, unused)


def _narrow(indices: Padded) -> Padded:
    """Indices before they were broadcast along axes of fixed size."""
    if (node := indices.value.node) and isinstance(node.op, Expand) and node.inputs[0].rank == len(indices.shape):
        source = node.inputs[0]
        if all(source.shape[axis] == indices.value.shape[axis] for axis in indices.counted):
            return Padded(
                source,
                tuple(n if isinstance(n, Count) else m for n, m in zip(indices.shape, source.shape, strict=True)),
            )
    return indices


@_rule(Gather)
def _gather(b: Tracer, op: Gather, x: Padded, indices: Padded) -> Padded:
    op.infer(*(y.value.type.with_shape([1] * len(y.shape)) for y in (x, indices)))
    (x, indices), shape = _aligned(b, [x, indices], [op.axis])
    source = _resized(b, x.value, op.axis, max(x.value.shape[op.axis], 1))
    index = _index(b, indices, x.shape[op.axis], source.shape[op.axis], 0)
    return Padded(b.apply(op, source, index), _with(shape, op.axis, indices.shape[op.axis]))


@_rule(Scatter)
def _scatter(b: Tracer, op: Scatter, x: Padded, indices: Padded, updates: Padded) -> Padded:
    """Updates that are not in use go to a spare place."""
    op.infer(*(y.value.type.with_shape([1] * len(y.shape)) for y in (x, indices, updates)))
    indices, room = _narrow(indices), x.value.shape[op.axis]
    for axis, size in enumerate(updates.shape):
        require(axis == op.axis or size <= x.shape[axis], "the updates do not fit")
        if isinstance(size, Count) and same(indices.shape[axis], 1):
            indices = _expand(b, Expand(_with(indices.shape, axis, size)), indices)
        indices = indices if same(indices.shape[axis], 1) else _conformed(b, indices, axis, size)
    index = _index(b, indices, x.shape[op.axis], room + 1, room)
    return Padded(b.apply(op, _resized(b, x.value, op.axis, room + 1), index, updates.value), x.shape)


@_rule(Reduce)
def _reduce(b: Tracer, op: Reduce, x: Padded) -> Padded:
    shape, dtype = tuple(1 if axis in op.axes else n for axis, n in enumerate(x.shape)), x.value.dtype
    if op.kind == "mean" and dtype.kind == "f" and counts_in(sizes := [x.shape[axis] for axis in op.axes]):
        total = b.reduce(b.cast(filled(b, x, op.axes, 0), np.promote_types(dtype, FLOAT32)), "sum", op.axes)
        return Padded(b.cast(total / b.cast(scalar(b, math.prod(sizes)), total.dtype), dtype), shape)
    return Padded(b.apply(op, filled(b, x, op.axes, neutral(op.kind, dtype))), shape)


@_rule(Softmax)
def _softmax(b: Tracer, op: Softmax, x: Padded) -> Padded:
    return Padded(b.apply(op, filled(b, x, op.axes, -math.inf)), x.shape)


@_rule(CumSum)
def _running_sum(b: Tracer, op: CumSum, x: Padded) -> Padded:
    return Padded(b.apply(op, filled(b, x, [op.axis], 0)), x.shape)


@_rule(TopK)
def _top_k(b: Tracer, op: TopK, x: Padded) -> list[Padded]:
    """The padding ranks last, since of equal values the earlier comes first."""
    require(0 <= op.k <= x.shape[op.axis], f"cannot take {op.k} of {x.shape[op.axis]} elements")
    last = neutral("max" if op.largest else "min", x.value.dtype)
    ranked = filled(b, x, [op.axis], math.nan if last == math.inf else last)
    results = b.apply_many(replace(op, k=min(capacity(op.k), ranked.shape[op.axis])), [ranked], 2)
    return [Padded(y, _with(x.shape, op.axis, op.k)) for y in results]


@_rule(Suppress)
def _suppress(b: Tracer, op: Suppress, boxes: Padded, candidates: Padded) -> Padded:
    for axis, size in enumerate(candidates.shape):
        boxes = _conformed(b, boxes, axis, size)
    return Padded(b.apply(op, boxes.value, filled(b, candidates, candidates.counted, False)), candidates.shape)


@_rule(TruePositions)
def _true_positions(b: Tracer, op: TruePositions, mask: Padded) -> list[Padded]:
    return [Padded(y, y.shape) for y in b.apply_many(op, [filled(b, mask, [0], False)], 2)]


@_rule(MatMul)
def _matmul(b: Tracer, op: MatMul, left: Padded, right: Padded) -> Padded:
    require(min(len(left.shape), len(right.shape)) >= 2, "the operands must be matrices")
    batch: tuple[Size, ...] = left.shape[:-2]
    if len(right.shape) > 2:
        (left, right), shape = _aligned(b, [left, right], [-2, -1])
        batch = shape[:-2]
    depth, last, first = _common(b, (left.shape[-1], right.shape[-2]), False), len(left.shape) - 1, len(right.shape) - 2
    factors = [filled(b, _conformed(b, x, axis, depth), [axis], 0) for x, axis in ((left, last), (right, first))]
    return Padded(b.apply(op, *factors), (*batch, left.shape[-2], right.shape[-1]))


@_rule(FromBoxes)
def _from_boxes(b: Tracer, op: FromBoxes, x: Padded, boxes: Padded) -> Padded:
    if x.counted or boxes.counted != [0]:
        raise Undecided
    y = b.apply(op, x.value, filled(b, boxes, [0], 0))
    return Padded(y, (boxes.shape[0], *y.shape[1:]))


@_rule(Conv, ConvTranspose, Pool, Normalize, Take, Interpolate, Repeat)
def _across_counts(b: Tracer, op: Any, x: Padded, *others: Padded) -> list[Padded]:
    """These work along other axes, and on each position of a counted one alike."""
    if isinstance(op, Repeat):
        along: Iterable[int] = [axis for axis, factor in enumerate(op.factors) if factor > 1]
    else:
        along = [normalize_axis(axis, len(x.shape)) for axis in getattr(op, "axes", range(1, len(x.shape)))]
    if set(along).intersection(x.counted) or any(other.counted for other in others):
        raise Undecided
    results = b.apply_many(op, [y.value for y in (x, *others)], 1)
    return [Padded(y, tuple(x.shape[a] if a in x.counted else n for a, n in enumerate(y.shape))) for y in results]
