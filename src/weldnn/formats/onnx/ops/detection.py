"""Choosing the best: TopK and NonMaxSuppression."""

import math

import numpy as np

from weldnn.formats.onnx.ops.common import number, sizes_in, stack, widened
from weldnn.formats.onnx.ops.indexing import coordinates, true_positions
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.counts import capacity, may_equal, same
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT64, require


@converts("TopK", outputs=2, promoted=("k",))
def top_k(
    b: Tracer, x: Value, k: Value, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, ...]:
    """The order is free when `sorted` is 0, so it is sorted then too."""
    require(k.type.size == 1, f"k must be one number, not of shape {k.shape}")
    return b.apply_many(TopK(axis, sizes_in(b, k)[0], largest), [x], 2)


@converts("NonMaxSuppression")
def non_max_suppression(
    b: Tracer,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    fits = scores.rank == 3 and may_equal(boxes.shape, (scores.shape[0], scores.shape[2], 4))
    require(fits, "it takes boxes (batch, n, 4) and scores (batch, classes, n)")
    batch, classes, n = scores.shape
    limit, overlap = min(int(number(b, most)), capacity(n)), number(b, iou_threshold)
    require(0 <= overlap <= 1, f"iou_threshold must be from 0 to 1, not {overlap}")
    if limit <= 0 or same(scores.type.size, 0):
        return b.constant(np.empty((0, 3)), INT64)
    first, second = b.split(widened(b, boxes), 2, -1)
    if center_point_box:
        corners = [first - second * 0.5, first + second * 0.5]
    else:  # Any two opposite corners.
        corners = [b.map("min", first, second), b.map("max", first, second)]
    ranked, order = b.apply_many(TopK(2, n), [scores], 2)
    shared = b.reshape(b.concat(corners, -1), (batch, 1, n, 4))
    ordered = b.apply(Gather(2), shared, b.reshape(order, (*order.shape, 1)))
    floor = b.cast(b.reshape(score_threshold, ()), scores.dtype) if score_threshold else None
    candidates = ranked >= -math.inf if floor is None else ranked > floor
    kept = true_positions(b, b.apply(Suppress(overlap, limit), ordered, candidates), capacity(batch * classes) * limit)
    picture, label, _ = coordinates(b, kept, scores.shape)
    return stack(b, [picture, label, b.apply(Gather(0), b.flatten(order, 0), kept)], 1)
