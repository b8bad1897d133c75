"""Ranking, suppressing boxes and cutting them out. Boxes are y1, x1, y2, x2."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import full, number, stack
from weldnn.formats.tensorflow.ops.shapes import IndexType
from weldnn.formats.tensorflow.table import converts, integer, integers, sizes_in
from weldnn.graph.core import Value
from weldnn.graph.counts import capacity
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.layout import channels_first, channels_last
from weldnn.graph.ops.regions import CropAndResize
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, INT32, require

_MOST_KEPT = 1 << 24


@converts("TopKV2", outputs=2)
def top_k(b: Tracer, x: Value, k: Value, *, sorted: bool = True, index_type: IndexType = "int32") -> list[Value]:
    values, places = b.apply_many(TopK(-1, sizes_in(b, k)[0]), [x], 2)
    return [values, b.cast(places, index_type)]


def _rows(b: Tracer, table: Value, places: Value) -> Value:
    """Of (..., n, m), the rows at places (..., k)."""
    return b.apply(Gather(-2), table, stack(b, [places], places.rank))


def _best(b: Tracer, scores: Value, count: int) -> tuple[Value, Value]:
    """The best scores along the last axis and their places. If there are too few, the rest are -inf at place 0."""
    require(0 <= count <= _MOST_KEPT, f"cannot keep {count} boxes")
    missing = max(count - scores.shape[-1], 0)
    values, places = b.apply_many(TopK(-1, count - missing), [scores], 2)
    pads = [*[(0, 0)] * (scores.rank - 1), (0, missing)]
    return b.pad(values, pads, value=-math.inf), b.pad(places, pads)


def _suppress(b: Tracer, boxes: Value, scores: Value, overlap: float, most: int) -> tuple[Value, Value]:
    """As `_best`, among the boxes (..., n, 4) that no better one overlaps. A score of -inf is no candidate."""
    require(0 <= overlap <= 1, f"the threshold of overlap must be from 0 to 1, not {overlap}")
    fits = boxes.rank == scores.rank + 1 and boxes.shape[-2:] == (scores.shape[-1], 4)
    require(fits, f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    ranked, order = b.apply_many(TopK(-1, scores.shape[-1]), [scores], 2)
    kept = b.apply(Suppress(overlap, most), _rows(b, boxes, order), ranked > -math.inf)
    best, places = _best(b, b.map("where", kept, ranked, -math.inf), most)
    return best, b.apply(Gather(-1), order, places)


def _suppress_by_class(
    b: Tracer, boxes: Value, scores: Value, overlap: float, each: int, most: int
) -> tuple[Value, Value, Value]:
    """Boxes (batch, 1 or classes, n, 4) and scores (batch, classes, n) give the best boxes, scores and classes."""
    each = min(each, most, scores.shape[2])
    kept, places = _suppress(b, boxes, scores, overlap, each)
    best, winners = _best(b, b.flatten(kept, 1), most)
    return _rows(b, b.flatten(_rows(b, boxes, places), 1, 2), winners), best, winners / each


def _in_order(b: Tracer, boxes: Value) -> Value:
    """From any two opposite corners."""
    first, second = b.split(boxes, 2, -1)
    return b.concat([b.map("min", first, second), b.map("max", first, second)], -1)


def _used(b: Tracer, scores: Value, *columns: Value) -> list[Value]:
    """The columns with zeros in the rows that hold no box, and then the number of those that do."""
    used = scores > -math.inf
    masks = (stack(b, [used], used.rank) if x.rank > used.rank else used for x in columns)
    cleared = [b.map("where", mask, x, 0) for mask, x in zip(masks, columns, strict=True)]
    return [*cleared, b.reduce(b.cast(used, INT32), "sum", [-1], keepdims=False)]


@converts("NonMaxSuppressionV5", outputs=3)
def suppress_with_scores(
    b: Tracer,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    threshold: Value | None = None,
    sigma: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    require(number(b, sigma) == 0, "soft suppression is not supported")
    limit = integer(b, most) if pad_to_max_output_size else min(integer(b, most), capacity(scores.shape[0]))
    if not scores.shape[0] or not limit:
        return [*(full(b, [limit], 0, dtype) for dtype in (INT32, scores.dtype)), b.constant(0, INT32)]
    candidates = b.map("where", scores > threshold, scores, -math.inf) if threshold else scores
    best, places = _suppress(b, _in_order(b, boxes), candidates, number(b, overlap), limit)
    *columns, count = _used(b, best, b.cast(places, INT32), best)
    length = limit if pad_to_max_output_size else b.count(count, limit)
    return [*(b.slice(x, 0, 0, length) for x in columns), count]


@converts("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", outputs=2)
def suppress(
    b: Tracer,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    threshold: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    found = suppress_with_scores(
        b, boxes, scores, most, overlap, threshold, pad_to_max_output_size=pad_to_max_output_size
    )
    return found[::2]


@converts("CombinedNonMaxSuppression", outputs=4)
def combined_suppress(
    b: Tracer,
    boxes: Value,
    scores: Value,
    most_of_class: Value,
    most: Value,
    overlap: Value,
    threshold: Value,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Value]:
    each, limit = integer(b, most_of_class), integer(b, most)
    limit = min(limit, each * scores.shape[2]) if pad_per_class else limit
    candidates = b.transpose(b.map("where", scores > threshold, scores, -math.inf), (0, 2, 1))
    corners = b.transpose(_in_order(b, boxes), (0, 2, 1, 3))
    corners, best, classes = _suppress_by_class(b, corners, candidates, number(b, overlap), each, limit)
    corners = b.activation(corners, "clip", ceiling=1.0) if clip_boxes else corners
    corners, best, classes, count = _used(b, best, corners, best, classes)
    return [corners, best, b.cast(classes, FLOAT32), count]


@converts("TFLite_Detection_PostProcess", outputs=4)
def detection_post_process(
    b: Tracer,
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    num_classes: int,
    max_detections: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    """Boxes, classes, scores and their count. Anchors are y, x, height, width. A surplus first score is background."""
    fits = scores.rank == 3 and 0 <= scores.shape[2] - num_classes <= 1 <= max_classes_per_detection
    require(fits and num_classes > 0, f"scores of shape {scores.shape} do not suit {num_classes} classes")
    shift, growth = b.split(b.slice(offsets, 2, 0, 4) / np.array([y_scale, x_scale, h_scale, w_scale]), 2, 2)
    middle, extent = b.split(anchors, 2, 1)
    centre, half = shift * extent + middle, b.map("exp", growth) * (extent * 0.5)
    boxes, scores = b.concat([centre - half, centre + half], 2), b.slice(scores, 2, -num_classes, None)

    def candidates(x: Value) -> Value:
        return b.map("where", x >= nms_score_threshold, x, -math.inf)

    if use_regular_nms:
        by_class = candidates(b.transpose(scores, (0, 2, 1)))
        settings = nms_iou_threshold, detections_per_class, max_detections
        boxes, best, classes = _suppress_by_class(b, stack(b, [boxes], 1), by_class, *settings)
        columns = _used(b, best, boxes, classes, best)
    else:
        highest = candidates(b.reduce(scores, "max", [2], keepdims=False))
        best, places = _suppress(b, boxes, highest, nms_iou_threshold, max_detections)
        each = min(max_classes_per_detection, num_classes)
        top, classes = b.apply_many(TopK(2, each), [_rows(b, scores, places)], 2)
        boxes, classes, top, count = _used(b, best, _rows(b, boxes, places), classes, top)
        columns = [b.flatten(x, 1, 2) for x in (stack(b, [boxes] * each, 2), classes, top)] + [count]
    spare = (0, max_detections * max_classes_per_detection - columns[0].shape[1])
    return [b.cast(b.pad(x, [(0, 0), spare, (0, 0)][: x.rank]), FLOAT32) for x in columns]


@converts("CropAndResize")
def crop_and_resize(
    b: Tracer,
    x: Value,
    boxes: Value,
    pictures: Value,
    size: Value | None = None,
    *,
    method: Literal["bilinear"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    """With three inputs it is OpenCV's: the boxes are DetectionOutput's rows, and outside the map lies its edge."""
    height, width = sizes = integers(b, size or pictures)
    require(0 < min(sizes) <= max(sizes) <= 1 << 12, f"cannot crop to size {sizes}")
    op, maps = CropAndResize((height, width)), channels_first(b.cast(x, FLOAT32))
    if size is None:
        return channels_last(b.apply(op, maps, b.reshape(boxes, (-1, 7))))
    top, left, bottom, right = b.split(boxes, 4, 1)
    rows = b.concat([*[stack(b, [b.cast(pictures, FLOAT32)], 1)] * 3, left, top, right, bottom], 1)
    y = channels_last(b.apply(op, maps, rows))
    for axis, first, last, count in (1, top, bottom, height), (2, left, right, width):
        at = first + (last - first) * (np.linspace(0, 1, count) if count > 1 else np.array([0.5]))
        outside = b.map("bit_or", at < 0, at > 1)
        shape = (boxes.shape[0], *(count if i == axis else 1 for i in (1, 2, 3)))
        y = b.map("where", b.reshape(outside, shape), extrapolation_value, y)
    return y
