"""Views, concatenation, resampling and purely pointwise work."""

from collections.abc import Sequence
from dataclasses import replace

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.placement import part_of, spans
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.fused import ConvSum, Narrow, anchor_of
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.resample import Interpolate, Take
from weldnn.graph.ops.shape import Concat, Expand, Pad, Repeat, Reshape, Slice, Transpose, View
from weldnn.kernels.common.access import Frame
from weldnn.kernels.common.call import Aligned, Size
from weldnn.kernels.common.layout import Layout, Mode, channels_last, coalesce
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.elementwise.pointwise import Pointwise
from weldnn.kernels.indexing.resample import Axis, Resample


def preferred_order(low: Lowering, like: Sequence[Value]) -> tuple[int, ...]:
    """Channels last if a window reads the node's result, and else as the first of these that has its rank."""
    result = low.node.outputs[0]
    readers = [anchor_of(user) for value in low.node.outputs for user in low.users[value] if user]
    if any(isinstance(op, Conv | ConvSum | Narrow | Pool) and inputs[0] in low.node.outputs for op, inputs in readers):
        return channels_last(result.rank)
    for value in like:
        if value.rank == result.rank and not value.constant:
            return low.tensor(value).layout.order
    return tuple(range(result.rank))


@lowers(type(None))
def pointwise(low: Lowering, op: None) -> None:
    largest_first = sorted(low.node.inputs, key=lambda value: -value.type.size)
    low.emit(Pointwise(low.epilogue(None, preferred_order(low, largest_first), padded=True)))


def _viewed(op: View, layout: Layout, result: Value) -> Layout | None:
    match op:
        case Transpose():
            return layout.transpose(op.order)
        case Slice():
            return layout.slice(op.axis, op.picks(layout.shape))
        case Expand():
            return layout.broadcast(result.shape)
        case Repeat():
            return layout.repeat(op.factors)
    return layout.reshape(result.shape)


@lowers(Reshape, Transpose, Slice, Expand, Repeat, epilogue=False)
def view(low: Lowering, op: View, x: Value) -> None:
    (result,), source = low.node.outputs, low.tensor(x)
    if (layout := _viewed(op, source.layout, result)) is None:
        source = low.arranged(x, range(x.rank) if isinstance(op, Reshape) else source.layout.order)
        layout = _viewed(op, source.layout, result)
    assert layout is not None
    low.alias(result, source.view(layout))


def _as_one_view(parts: list[Tensor], axis: int) -> Tensor | None:
    """Views of one tensor that differ only by regular steps, as when space-to-depth is spelled out in slices."""
    first = parts[0]
    if any(part.contents is not first.contents or part.layout.axes != first.layout.axes for part in parts):
        return None
    offsets, modes = [part.layout.offset for part in parts], first.layout.axes[axis]
    while len(offsets) > 1:
        stride = offsets[1] - offsets[0]
        size = next((i for i, offset in enumerate(offsets) if offset != offsets[0] + i * stride), len(offsets))
        if offsets != [start + i * stride for start in offsets[::size] for i in range(size)]:
            return None
        offsets, modes = offsets[::size], (Mode(size, stride), *modes)
    axes = first.layout.axes
    return replace(first, layout=Layout((*axes[:axis], coalesce(modes), *axes[axis + 1 :]), offsets[0]), padded_to=0)


@lowers(Concat, epilogue=False)
def concat(low: Lowering, op: Concat, *parts: Value) -> None:
    whole = low.output(low.node.outputs[0], preferred_order(low, [part for part in parts if part.type.size]))
    elsewhere = not any(value.constant or low.stored(span) for value, span in spans(parts, op.axis))
    joined = _as_one_view([*map(low.tensor, parts)], op.axis) if elsewhere else None
    if joined and joined.storage is not whole.storage:
        return low.copy(joined, whole)
    for value, span in spans(parts, op.axis):
        if stored := low.stored(span):
            whole.contents.parts.append(stored.contents)
        elif value.type.size:
            source, target = low.tensor(value), part_of(whole, op.axis, span)
            assert target is not None
            low.copy(source, target)
            in_place = (source.storage, source.layout) == (target.storage, target.layout)
            whole.contents.parts.append(source.contents if in_place else target.contents)


@lowers(Pad, Take, Interpolate)
def resample(low: Lowering, op: Pad | Take | Interpolate, x: Value, *tables: Value) -> None:
    source, shape = low.simple(x), low.node.outputs[0].shape
    order = preferred_order(low, [x])
    out = low.epilogue(Frame.of(shape, order), order, padded=True)
    axes = []
    for axis in order:
        size, pitch = Aligned if axis == order[-1] else Size, source.layout.strides[axis]
        entry = Axis(size(shape[axis]), size(x.shape[axis]), 1 if pitch == 1 else Aligned(pitch))
        if isinstance(op, Pad):
            entry = entry._replace(shifted=True, shift=size(op.pads[axis][0])) if any(op.pads[axis]) else entry
        elif axis in op.axes:
            positions, *weights = tables[op.axes.index(axis) :: len(op.axes)]
            entry = entry._replace(tabled=True, positions=low.arranged(positions, range(positions.rank)))
            if weights:
                entry = entry._replace(weighted=True, weights=low.tensor(weights[0]), taps=positions.shape[1])
        axes.append(entry)
    fill = op.value if isinstance(op, Pad) else op.fill if isinstance(op, Take) else 0
    low.emit(Resample(source, tuple(axes), float(fill) if x.dtype.kind == "f" else int(fill), out))
