"""Rewrites that let producers write into concatenations, so that those cost no launch."""

import itertools
import math

from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.fused import PRODUCTS, Narrow
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import Pool
from weldnn.graph.ops.shape import Concat, Repeat, Reshape, Slice, Transpose
from weldnn.graph.types import broadcast
from weldnn.passes.move_views import pointwise_before_views
from weldnn.passes.rewrite import Rewriter, producer

_FURTHEST = 6
"""How many views and concatenations are followed back."""
_MOST_RUNS = 8
_WORTH_A_LAUNCH = 8 << 20
"""Elements that need not be moved."""


def _starts(parts: tuple[Value, ...], axis: int) -> list[int]:
    return list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))


def _whole_parts(b: Rewriter, x: Value, axis: int, picks: range) -> tuple[Value, ...]:
    """The inputs that make up this slice of a concatenation, whose later axes may have been reshaped."""
    source = found[1][0] if (found := b.sole(x, Reshape)) else x
    concat = b.sole(source, Concat)
    if not concat or concat[0].axis != axis or source.shape[: axis + 1] != x.shape[: axis + 1]:
        return ()
    starts = _starts(concat[1], axis)
    fits = picks.start in starts and picks.stop in starts
    return concat[1][starts.index(picks.start) : starts.index(picks.stop)] if fits else ()


def split_of_joined(b: Rewriter, op: Slice, inputs: tuple[Value, ...]) -> Value | None:
    """A detector joins boxes and scores at each level, joins the levels, and splits the two again. They stay apart."""
    (x,) = inputs
    if not (found := producer(x, Concat)) or found[0].axis == op.axis or op.step != 1:
        return None
    levels = [_whole_parts(b, level, op.axis, op.picks(x.shape)) for level in found[1]]
    if not all(levels):
        return None
    readers = [user and user.op for user in b.users.get(x, [None])]
    if not all(isinstance(reader, Slice) and reader.axis == op.axis for reader in readers):
        return None
    b.absorb(x)
    shapes = [op.infer(level.type).shape for level in found[1]]
    parts = [b.reshape(b.concat(own, op.axis), shape) for own, shape in zip(levels, shapes, strict=True)]
    return b.apply(found[0], *parts)


def _takes_steps(b: Rewriter, x: Value, reach: int = _FURTHEST) -> bool:
    """Whether pointwise work on x would join the launches that compute it, in place of storing it."""
    if not (node := x.node) or b.readers[x] > 1 or not reach:
        return bool(x.constant)
    if isinstance(node.op, Concat):
        return all(_takes_steps(b, part, reach - 1) for part in node.inputs)
    if isinstance(node.op, Reshape | Transpose):
        return not producer(node.inputs[0], Concat) and _takes_steps(b, node.inputs[0], reach - 1)
    return isinstance(node.op, (*PRODUCTS, Map, Cast, Pool))


def pointwise_before_concat(b: Rewriter, op: Map | Cast, inputs: tuple[Value, ...]) -> Value | None:
    """Pointwise work with constants is done on each part, where it joins that one's producer."""
    varying = [x for x in inputs if not x.constant]
    if len(varying) != 1 or not (found := producer(x := varying[0], Concat)) or not _takes_steps(b, x):
        return None
    if broadcast(*(value.shape for value in inputs)) != x.shape:
        return None
    concat, parts = found
    axis, results = concat.axis - x.rank, []
    for part, span in zip(parts, itertools.pairwise(_starts(parts, axis)), strict=True):
        own = tuple(
            part if y is x else b.slice(y, axis, *span) if y.rank >= -axis and y.shape[axis] > 1 else y for y in inputs
        )
        moved = not part.constant and (pointwise_before_concat(b, op, own) or pointwise_before_views(b, op, own))
        results.append(moved or b.apply(op, *own))
    b.absorb(x)
    return b.apply(concat, *results)


def conv_of_upsampled_part(b: Rewriter, op: Conv, inputs: tuple[Value, ...]) -> Value | None:
    """A 1x1 convolution multiplies an upsampled part while it is small, and adds that to the other part's product."""
    (x, w), found = inputs, b.sole(inputs[0], Concat)
    if not found or found[0].axis != 1 or len(found[1]) != 2 or not (op.is_pointwise and w.constant):
        return None
    first = w.shape[1] - found[1][1].shape[1]
    for (large, other), spans in (found[1], ((0, first), (first, None))), (found[1][::-1], ((first, None), (0, first))):
        if (upsampling := b.sole(large, Repeat)) and upsampling[0].factors[:2] == (1, 1):
            repeat, (small,) = upsampling
            partial_sums = 4 * small.type.size // small.shape[1] * w.shape[0]  # Float32, written and read.
            if 2 * large.type.size - small.type.size - partial_sums >= _WORTH_A_LAUNCH:
                b.absorb(x)
                b.absorb(large)
                partial = b.apply(repeat, b.apply(op, small, b.slice(w, 1, *spans[0])))
                return b.apply(op, other, b.slice(w, 1, *spans[1])) + partial
    return None


def runs_of_channels(b: Rewriter, op: Conv | Narrow, inputs: tuple[Value, ...]) -> Value | None:
    """Some of each attention head's channels, as a convolution's input, are a concatenation of slices."""
    x, nodes = inputs[0], []
    for kind in Reshape, Slice, Reshape:
        if not x.node or not isinstance(x.node.op, kind):
            return None
        nodes.append(x.node)
        x = x.node.inputs[0]
    pick, heads = nodes[1].op, nodes[1].inputs[0].shape
    assert isinstance(pick, Slice)
    if (pick.axis, pick.step) != (2, 1) or heads[1] > _MOST_RUNS or len(inputs) != 2:
        return None
    if not (x.node and isinstance(x.node.op, Map | Cast)):
        return None
    picks, (batch, channels, *spatial) = pick.picks(heads), inputs[0].shape
    if heads[0] != batch or x.shape != (batch, math.prod(heads[1:3]), *spatial) or channels != heads[1] * len(picks):
        return None
    runs = [b.slice(x, 1, head + picks.start, head + picks.stop) for head in range(0, x.shape[1], heads[2])]
    return b.apply(op, b.concat(runs), inputs[1])


def _rejoined(b: Rewriter, op: Concat, parts: tuple[Value, ...]) -> list[Value]:
    """Neighbouring slices of one tensor as one."""
    joined = list(parts[:1])
    for part in parts[1:]:
        before, after = producer(joined[-1], Slice), producer(part, Slice)
        if before and after and before[1] == after[1] and before[0].axis == after[0].axis == op.axis:
            (x,) = after[1]
            left, right = before[0].picks(x.shape), after[0].picks(x.shape)
            if left.step == right.step == 1 and left.stop == right.start:
                joined[-1] = b.slice(x, op.axis, left.start, right.stop)
                continue
        joined.append(part)
    return joined


def _nested(b: Rewriter, op: Concat, parts: list[Value]) -> list[Value]:
    """With an earlier concatenation in place of each run of its inputs. It can lie within only one other."""
    nested, index = list[Value](), 0
    while index < len(parts):
        run, whole = b.made.get((op, *parts[index : index + 2]), ([], None))
        # Stored in half precision, it might lose what its parts need here.
        exact = whole and (not whole.fits_half or all(part.fits_half for part in run))
        if not (exact and parts[index : index + len(run)] == run and (Concat, whole) not in b.made):
            run, whole = parts[index : index + 1], parts[index]
        inner = producer(whole, Concat)
        is_taken, b.made[Concat, whole] = (Concat, whole) in b.made, True
        apart = is_taken and inner and inner[0] == op and not any(producer(part, Concat) for part in inner[1])
        nested += inner[1] if inner and apart else [whole]
        index += len(run)
    return nested


def share_parts(b: Rewriter, op: Concat, inputs: tuple[Value, ...]) -> Value:
    """The halves of a split are written together, and a concatenation that extends another lies round it."""
    parts = _rejoined(b, op, inputs)
    nested = _nested(b, op, parts)
    if len(nested) == 1 and nested[0].dtype.kind == "f" and not nested[0].fits_half:
        nested = list(inputs)  # It would inherit a mark that does not hold for its other readers.
    whole = b.apply(op, *nested)
    b.made[op, *parts[:2]] = parts, whole
    return whole


MOVING_RULES = (split_of_joined, pointwise_before_concat)
SHARING_RULES = (conv_of_upsampled_part, runs_of_channels, share_parts)
