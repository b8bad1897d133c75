"""The figures for a run's outcome: against labels, and against another run's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from weldnn.evaluation.average_precision import average_precision
from weldnn.evaluation.outcome import Outcome
from weldnn.evaluation.truth import Annotation, Truth

Figures = dict[str, float | None]
"""Shares from 0 to 1, by name. One is None if the pictures hold nothing to measure it on."""

_COMPARED = {
    "": ("", "bbox", "bbox"),
    "mask": ("mask_", "segm", "segmentation"),
    "corners": ("oriented_", "segm", "segmentation"),
    "keypoints": ("keypoint_", "keypoints", "keypoints"),
}
"""For a detection's box and its other fields: how its figures' names start, COCO's kind, and the labels' key."""
_MOST_POSES = 20
"""COCO looks at no more of a class in a picture."""
_SURE = 0.25
"""In agreement, the reference's detections count as objects from this score."""


def accuracy(outcome: Outcome, truth: Truth, classes: dict[int, int]) -> Figures:
    """`classes` has the model's class for each category that counts."""
    wanted = {
        path: [
            (_in_pixels(one, size) if truth.in_fractions else one) | {"category_id": classes[one["category_id"]]}
            for one in truth.pictures[path]
            if one["category_id"] in classes
        ]
        for path, size in outcome.sizes.items()
    }
    if outcome.kind == "classes":
        return _tops(outcome, {path: found[0]["category_id"] for path, found in wanted.items() if found})
    figures = _precisions(outcome, "", wanted)
    for name in outcome.fields:
        if labelled(truth, name):
            figures |= _precisions(outcome, name, wanted)
    return figures


def labelled(truth: Truth, field: str) -> bool:
    """Whether the labels have what this field of a detection is compared with."""
    return any(_COMPARED[field][2] in one for some in truth.pictures.values() for one in some)


def agreement(outcome: Outcome, reference: Outcome) -> Figures:
    """The reference's results take the place of labels."""
    theirs = {path: reference.results[path] for path in outcome.sizes if path in reference.results}
    if outcome.kind == "classes":
        return _tops(outcome, {path: best[0] for path, best in theirs.items() if best})
    if outcome.kind == "detections":
        figures: Figures = {}
        for name in "", *outcome.fields:
            most = _MOST_POSES if name == "keypoints" else math.inf
            figures |= _precisions(outcome, name, {path: _objects(found, most) for path, found in theirs.items()})
        return figures
    pairs = [(outcome.results[path], values) for path, values in theirs.items()]
    if outcome.kind == "segments":
        return {"pixels": _mean([np.mean(ours == values) for ours, values in pairs])}
    return {"similarity": _mean([_similarity(ours, values) for ours, values in pairs])}


def _tops(outcome: Outcome, wanted: dict[str, int]) -> Figures:
    return {f"top{k}": _mean([one in outcome.results[path][:k] for path, one in wanted.items()]) for k in (1, 5)}


def _precisions(outcome: Outcome, field: str, wanted: dict[str, list[Annotation]]) -> Figures:
    prefix, kind, key = _COMPARED[field]
    example = next((one[key] for some in wanted.values() for one in some if key in one), ())
    wanted = {path: [one if key in one else _ignored(one, example) for one in some] for path, some in wanted.items()}
    found = average_precision(kind, {path: outcome.sizes[path] for path in wanted}, wanted, outcome.results)
    return dict(zip((f"{prefix}map", f"{prefix}map50"), found or (None, None), strict=True))


def _ignored(annotation: Annotation, example: Any) -> Annotation:
    """An object that has only a box is neither missed nor falsely found: it is a crowd that fills its box."""
    left, top, width, height = annotation["bbox"]
    outline = [left, top, left + width, top, left + width, top + height, left, top + height]
    return annotation | {"iscrowd": 1, "segmentation": [outline], "keypoints": [0] * len(example)}


def _objects(detections: list[Annotation], most: float) -> list[Annotation]:
    """The sure ones, up to so many of a class. A box that was clipped to nothing overlaps no other, not even itself."""
    ranks = defaultdict[int, Iterator[int]](itertools.count)
    counted = (one for one in detections if next(ranks[one["category_id"]]) < most)
    return [one for one in counted if one["score"] > _SURE and min(one["bbox"][2:]) > 0]


def _in_pixels(annotation: Annotation, size: tuple[int, int]) -> Annotation:
    def scaled(values: list[float], *more: int) -> Any:
        return (np.reshape(values, (-1, 2 + len(more))) * (*size, *more)).ravel().tolist()

    pixels = annotation | {"bbox": scaled(annotation["bbox"])}
    if "segmentation" in annotation:
        pixels["segmentation"] = list(map(scaled, annotation["segmentation"]))
    if "keypoints" in annotation:
        pixels["keypoints"] = scaled(annotation["keypoints"], 1)
    return pixels


def _similarity(ours: Any, theirs: Any) -> float:
    """One less the error's length over the reference's. What is not finite is not alike at all."""
    if ours.shape != theirs.shape:
        return 0.0
    error, length = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
    return 1.0 if not error else float(1 - error / length) if error < length else 0.0


def _mean(values: list[Any]) -> float | None:
    return float(np.mean(values)) if values else None
