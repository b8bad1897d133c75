"""A pipeline's run over a data set: what is kept of each result, and how fast the network is."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weldnn.evaluation.average_precision import compressed
from weldnn.evaluation.truth import Annotation
from weldnn.graph.types import Array
from weldnn.jobs.files import File
from weldnn.jobs.records import Record
from weldnn.jobs.run import photo_results
from weldnn.net.network import overlapped
from weldnn.pictures.pipeline import Pipeline, fields_of, runner_of

_MOST_DETECTIONS = 100
"""Of a picture, as in COCO's challenge."""
_MOST_VALUES = 4096
"""Of a result that is an array. A data set's whole maps would not fit in memory."""
_TIMED_SECONDS = 0.5


@dataclass
class Outcome:
    kind: str = ""
    """The records' key for such results, or "values"."""
    results: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    """What a detection has beside its box."""


def outcome_of(
    pipeline: Pipeline[Any], paths: list[str], labelled_at: Mapping[str, tuple[int, int]], step: Callable[[int], None]
) -> Outcome:
    """`step` is told how many pictures are done."""
    outcome = Outcome(fields=fields_of(pipeline))
    with contextlib.closing(photo_results(pipeline, list(map(File, paths)))) as results:
        for done, (path, (record, result)) in enumerate(zip(paths, results, strict=True), 1):
            if "error" in record:
                outcome.faults[path] = record["error"]
            elif (stated := labelled_at.get(path, size := (record["width"], record["height"]))) != size:
                cause = "before its EXIF rotation" if stated == size[::-1] else "at another size"
                sides = "{} x {}, and it is {} x {}".format(*stated, *size)
                outcome.faults[path] = f"{record['input']} was labelled {cause}: the labels say {sides}"
            else:
                outcome.sizes[path] = size
                outcome.kind, outcome.results[path] = _kept(record, result)
            step(done)
    return outcome


def speed(pipeline: Pipeline[Any], paths: list[str]) -> float:
    """Pictures a second, in batches that are already decoded and on the device. Reading files would hide the gain."""
    runner = runner_of(pipeline)
    placed = runner.place(list(runner.read(itertools.islice(itertools.cycle(paths), pipeline.batch))))
    if runner.gpu:
        runner.start(placed)()
    runs, began = 0, time.perf_counter()
    while not runs or time.perf_counter() < began + _TIMED_SECONDS:
        count = max(1, runs // 2)
        runs += sum(1 for _ in overlapped(runner.start(placed) for _ in range(count)))
    return runs * pipeline.batch / (time.perf_counter() - began)


def keypoints_of(pipeline: Pipeline[Any]) -> int:
    """How many an object has."""
    if "keypoints" not in fields_of(pipeline):
        return 0
    with warnings.catch_warnings(action="ignore"):
        return int(pipeline(np.full((64, 64, 3), 128, np.uint8)).keypoints.shape[1])


def _kept(record: Record, result: Any) -> tuple[str, Any]:
    if "classes" in record:  # A score that is NaN would rank first.
        return "classes", [one["class"] for one in record["classes"] if one["score"] is not None]
    if "detections" in record:
        finite = (one for one in record["detections"] if None not in (one["score"], *one["box"]))
        return "detections", list(map(_annotation, itertools.islice(finite, _MOST_DETECTIONS)))
    arrays = result.outputs.values() if "outputs" in record else [result]
    values = np.concatenate(list(map(np.ravel, arrays)))
    if values.size > _MOST_VALUES:
        values = values[np.random.default_rng(0).integers(values.size, size=_MOST_VALUES)]
    return ("segments", values) if "segments" in record else ("values", values.astype(np.float32))


def _annotation(detection: Record) -> Annotation:
    left, top, right, bottom = detection["box"]
    box = [left, top, right - left, bottom - top]
    annotation = {"category_id": detection["class"], "score": detection["score"], "bbox": box}
    if "mask" in detection:
        annotation["segmentation"] = compressed(detection["mask"])
    if "corners" in detection:
        annotation["segmentation"] = [_finite(detection["corners"]).ravel().tolist()]
    if "keypoints" in detection:
        points = _finite(detection["keypoints"])
        annotation["keypoints"] = np.column_stack([points[:, :2], np.ones(len(points))]).ravel()
    return annotation


def _finite(points: list[list[float | None]]) -> Array:
    return np.nan_to_num(np.array(points, np.float32))
