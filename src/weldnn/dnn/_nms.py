"""Non-maximum suppression of (x, y, width, height) boxes."""

from typing import Any

import numpy as np

from weldnn.dnn._arguments import as_array, as_number, vector
from weldnn.dnn._errors import public
from weldnn.errors import InputError
from weldnn.graph.types import Array


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, rounded as OpenCV does. For it, two boxes without area are the same box."""
    sides = np.minimum(box[:2] + box[2:], others[:, :2] + others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
    areas = box[2] * box[3] + others[:, 2] * others[:, 3]
    with np.errstate(all="ignore"):
        return 1 - np.where(areas <= np.finfo(float).eps, 0, 1 - shared / (areas - shared)).astype(np.float32)


@public
def NMSBoxesBatched(
    bboxes: Any,
    scores: Any,
    class_ids: Any,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Any:
    """As `NMSBoxes`, but a box only suppresses boxes of its own class."""
    boxes, scores = as_array(bboxes, "bboxes").astype(float), as_array(scores, "scores").astype(np.float32).ravel()
    classes = np.zeros(len(scores)) if class_ids is None else as_array(class_ids, "class_ids").ravel()
    if boxes.size != 4 * len(scores) or (boxes.size and boxes.shape[-1] != 4):
        raise InputError(f"bboxes must hold 4 numbers for each of the {len(scores)} scores, not shape {boxes.shape}")
    if len(classes) != len(scores):
        raise InputError(f"there are {len(classes)} class_ids for {len(scores)} scores")
    least = np.float32(as_number(score_threshold, "score_threshold"))
    most, decay = np.float32(as_number(nms_threshold, "nms_threshold")), np.float32(as_number(eta, "eta"))
    if not (least >= 0 and most >= 0 and decay > 0):
        raise InputError("score_threshold and nms_threshold must not be negative, and eta must be positive")

    boxes, limit = boxes.reshape(-1, 4), int(as_number(top_k, "top_k"))
    waiting = np.flatnonzero(scores > least)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")][: limit if limit > 0 else None]
    worst, kept = np.zeros(len(waiting), np.float32), []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        if decay < 1 and most > 0.5:
            most *= decay
        overlaps = np.where(classes[waiting] == classes[best], _overlaps(boxes[best], boxes[waiting]), 0)
        worst = np.maximum(worst[1:], overlaps)
        waiting, worst = waiting[worst <= most], worst[worst <= most]
    return vector(kept, np.int32)


def NMSBoxes(
    bboxes: Any, scores: Any, score_threshold: float, nms_threshold: float, eta: float = 1.0, top_k: int = 0
) -> Any:
    """The indices of the boxes kept, best first. Only the `top_k` best scores above the threshold take part."""
    return NMSBoxesBatched(bboxes, scores, None, score_threshold, nms_threshold, eta, top_k)
