"""The figures for a run's outcome: against labels, and against another run's."""

from typing import Any

import numpy as np

from weldnn.evaluation.average_precision import average_precision
from weldnn.evaluation.outcome import Outcome
from weldnn.evaluation.truth import Annotation, Truth

Figures = dict[str, float | None]
"""Shares from 0 to 1, by name. One is None if the pictures hold nothing to measure it on."""

SURE = 0.25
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
    return _precisions(outcome, wanted)


def agreement(outcome: Outcome, reference: Outcome) -> Figures:
    """The reference's results take the place of labels."""
    theirs = {path: reference.results[path] for path in outcome.sizes if path in reference.results}
    if outcome.kind == "classes":
        return _tops(outcome, {path: best[0] for path, best in theirs.items() if best})
    if outcome.kind == "detections":
        return _precisions(outcome, {path: list(filter(_is_object, found)) for path, found in theirs.items()})
    pairs = [(outcome.results[path], values) for path, values in theirs.items()]
    if outcome.kind == "segments":
        return {"pixels": _mean([np.mean(ours == values) for ours, values in pairs])}
    return {"similarity": _mean([_similarity(ours, values) for ours, values in pairs])}


def _tops(outcome: Outcome, wanted: dict[str, int]) -> Figures:
    return {f"top{k}": _mean([one in outcome.results[path][:k] for path, one in wanted.items()]) for k in (1, 5)}


def _precisions(outcome: Outcome, wanted: dict[str, list[Annotation]]) -> Figures:
    sizes = {path: outcome.sizes[path] for path in wanted}
    figures: Figures = {}
    for prefix, kind in {"": "bbox"}.items():
        found = average_precision(kind, sizes, wanted, outcome.results) or (None, None)
        figures |= zip((f"{prefix}map", f"{prefix}map50"), found, strict=True)
    return figures


def _is_object(detection: Annotation) -> bool:
    """A box that was clipped to nothing overlaps no other, not even itself."""
    return bool(detection["score"] > SURE and min(detection["bbox"][2:]) > 0)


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
    error, length = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
    return 1.0 if not error else float(1 - error / length) if error < length else 0.0


def _mean(values: list[Any]) -> float | None:
    return float(np.mean(values)) if values else None
