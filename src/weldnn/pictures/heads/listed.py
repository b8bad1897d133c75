"""Exports that end in their own NMS, and give lists of what it kept."""

import re
from collections.abc import Callable

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Shape, require
from weldnn.pictures.evidence import Evidence, origin
from weldnn.pictures.heads.base import Head, Rows, columns, filled, grid, points
from weldnn.pictures.model import FREE, Model

_TENSORFLOW = "TFLite_Detection_PostProcess|StatefulPartitionedCall|^detection_boxes"


class OwnNms(Head):
    """Corners in pixels, scores and classes as outputs of their own, with or without a batch axis and a count.
    torchvision's detectors may add masks or keypoints, and MMDetection's have the score beside the box."""

    layout, prototypes = "nms", False
    overlap: float | None = None
    doubt = "if its boxes are fractions with the top first, give --layout tf-ssd"

    def __init__(self, model: Model) -> None:
        left, self._parts = dict(model.outputs), dict[str, str]()

        def take(
            part: str, name: str, fits: Callable[[Value], bool], sign: Callable[[Value], bool] | None = None
        ) -> None:
            """The output that fits and has such a name or, if none has, that shows the sign."""
            found = [own for own, y in left.items() if fits(y)]
            found = [own for own in found if re.search(name, own, re.IGNORECASE)] or [
                own for own in found if not sign or sign(left[own])
            ]
            if len(found) == 1:
                self._parts[part] = found[0]
                del left[found[0]]

        take(
            "boxes",
            "box|^dets$",
            lambda y: y.dtype.kind == "f" and y.rank in (2, 3) and y.shape[-1] in (4, 5, FREE),
            lambda y: y.shape[-1] != FREE,
        )
        require(self._parts, "it takes boxes")
        shape = model.outputs[self._parts["boxes"]].shape
        self._batched = len(shape) == 3

        def is_list(y: Value) -> bool:
            return y.rank == len(shape) - 1 or y.shape == (*shape[:-1], 1)

        take(
            "count",
            "num|count",
            lambda y: self._batched and y.shape in ((1,), (FREE,), (1, 1), (FREE, 1)),
            lambda y: y.rank == 1 or shape[1] > 1,
        )
        take(
            "classes",
            "label|class|PostProcess:1|Call:2",
            is_list,
            lambda y: {y.dtype.kind, origin(y).dtype.kind} != {"f"},
        )
        if shape[-1] != 5:
            take("scores", "^(?!keypoints).*score", is_list)
        require("classes" in self._parts and ("scores" in self._parts or shape[-1] == 5), "it takes scores and classes")
        if not self._batched:
            take("keypoints", "keypoints", lambda y: y.rank == 3 and y.shape[2] in (3, FREE))
            self.maps = next((name for name, y in left.items() if y.rank == 4), "")
        self.reads, self.keypoints = list(self._parts.values()), 3 * ("keypoints" in self._parts)
        self.evidence = Evidence.POSSIBLE if model.named(_TENSORFLOW) else Evidence.STEPS
        if self._batched and not model.counted and grid(model.size, shape[1]) is not None:  # Nothing has chosen yet.
            self.overlap = Head.overlap
        if "orig_target_sizes" in model.inputs:  # RT-DETR and D-FINE, as their authors export them.
            self.usual = Preprocessing(antialias=True)

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        found = dict(zip(self._parts, outputs, strict=True))
        count, lists = found.pop("count", None), []
        for x in filled(b, self._batched, *found.values()):
            lists.append(b.reshape(x, (batch, x.shape[self._batched], -1)))
        found = dict(zip(found, lists, strict=True))
        box, beside = columns(b, found["boxes"], 4)
        scores, rows = found.get("scores", beside), np.arange(box.shape[1], dtype=FLOAT32)[:, None]
        used = b.reshape(count, (batch, 1, 1)) > rows if count else b.map("bit_not", b.map("equal", scores, -1))
        keypoints = points(b, found["keypoints"], 3) if self.keypoints else None
        return Rows(points(b, box), b.map("where", used, scores, 0), found["classes"], keypoints=keypoints)


class TensorFlowSsd(OwnNms):
    """As TensorFlow's object detection exports give them: top, left, bottom and right in fractions."""

    layout, usual, doubt = "tf-ssd", Preprocessing(mean=127.5, std=127.5), Head.doubt

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        require(self._batched, "it takes a batch axis")
        self.evidence = Evidence.STEPS if model.named(_TENSORFLOW) else Evidence.POSSIBLE

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        rows = super().decode(b, size, batch, *outputs)
        return rows._replace(boxes=b.slice(rows.boxes, 3, None, None, -1) * np.array(size[::-1], float))


class Yolov7(Head):
    """One list (n, 7) of a picture's number, corners, a class and a score. YOLO-NAS's flat list has the score first."""

    layout, overlap = "yolov7", None

    def __init__(self, model: Model) -> None:
        self.reads = [name for name, y in model.outputs.items() if y.rank == 2 and y.shape[1] == 7]
        require(len(self.reads) == len(model.outputs) == 1, "it takes one list")
        self._score_first = bool(model.named("flat_predictions"))
        if model.counted or model.outputs[self.reads[0]].shape[0] > 1:
            self.evidence = Evidence.SHAPES

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        picture, box, *last = columns(b, b.reshape(filled(b, 0, *outputs)[0], (1, -1, 7)), 1, 4, 1)
        scores, classes = last if self._score_first else last[::-1]
        return Rows(points(b, box), of_each_picture(b, batch, picture, scores), classes)


def of_each_picture(b: Tracer, batch: int, picture: Value, scores: Value) -> Value:
    """From one list for the whole batch: each picture's scores, with 0 for the others' rows."""
    return b.map("where", b.map("equal", picture, np.arange(batch, dtype=FLOAT32)[:, None, None]), scores, 0)
