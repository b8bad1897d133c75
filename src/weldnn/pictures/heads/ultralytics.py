"""The heads of YOLOv8 to YOLO26: a column for each cell, or the best rows. Each may have masks, keypoints or angles."""

import math
from typing import ClassVar

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Shape, require
from weldnn.pictures.evidence import Evidence, last_step, parts
from weldnn.pictures.heads.base import Head, Rows, columns, corners, filled, grid, of_rank, points
from weldnn.pictures.model import Model

_COCO_KEYPOINTS = 17, 3
_DOTA_CLASSES = 15


def prototypes(head: Head, model: Model) -> int:
    """How many the model gives for masks. Older exports also give each map's raw rows, on five axes."""
    maps = of_rank(model, 4)
    require(len(maps) <= 1 and len([*maps, *of_rank(model, 3), *of_rank(model, 5)]) == len(model.outputs), "outputs")
    head.maps, head.maps_last = next(iter(maps), ""), model.channels_last
    return maps[head.maps][3 if model.channels_last else 1] if maps else 0


class _Ultralytics(Head):
    task: ClassVar[str] = "detect"

    def _read(self, model: Model) -> Value:
        """The output with the boxes."""
        self._extra, self.reads, stated = prototypes(self, model), list(of_rank(model, 3)), model.stated
        require(len(self.reads) == 1 and (self.task == "detect" or not self.maps), "it takes one output of boxes")
        self._stated = stated.ultralytics == ("segment" if self.maps else self.task) and not stated.family
        self._in_fractions = self._stated and model.channels_last  # As its exports for TensorFlow are.
        if self.task == "pose":
            shape = stated.keypoints or _COCO_KEYPOINTS
            self._extra, self.keypoints = math.prod(shape), shape[-1]
        elif self.task == "obb":
            self._extra, self.oriented = 1, True
        return model.outputs[self.reads[0]]

    def _rows(self, b: Tracer, size: Shape, boxes: Value, scores: Value, extra: Value) -> Rows:
        keypoints = points(b, extra, self.keypoints) if self.keypoints else None
        if self._in_fractions:
            boxes *= np.array(size[::-1], float)
            keypoints = keypoints and keypoints * np.array((*size[::-1], 1)[: self.keypoints], float)
        angles, coefficients = extra if self.oriented else None, extra if self.maps else None
        return Rows(boxes, scores, keypoints=keypoints, angles=angles, coefficients=coefficients)


class Yolov8(_Ultralytics):
    """For each cell a centre, a size and the classes' scores."""

    layout = "yolov8"
    doubt = "if it also gives keypoints or angles, give --layout yolov8-pose or yolov8-obb"

    def __init__(self, model: Model) -> None:
        output = self._read(model)
        cells = [grid(model.size, n) is not None for n in output.shape[1:]]
        self._axis = 2 if cells == [True, False] else 1  # Some users transpose it.
        width, pieces = output.shape[self._axis], parts(output, self._axis)
        scored = [n for n, part in pieces[1:2] if pieces[0][0] == 4 and last_step(part) == Map("sigmoid")]
        extra = width - 4 - (scored or [1])[0]
        if self.task == "pose" and not model.stated.keypoints and extra > 0 and not extra % 3:
            self._extra = extra
        self.classes = width - 4 - self._extra
        require(self.classes > 0 and not model.counted, "it takes a score for each class")
        usual = {"pose": width == 5 + math.prod(_COCO_KEYPOINTS), "obb": self.classes == _DOTA_CLASSES}
        if self._stated:
            self.overlap = 0.7
            if not model.stated.suppressed and (any(cells) or output.shape[1] < output.shape[2]):
                self.evidence = Evidence.METADATA
        elif scored and (self._axis == 1 or [n for n, _ in pieces[:2]] != [4, 1] or width == 5):
            self.evidence = Evidence.STEPS if scored == [self.classes] else Evidence.POSSIBLE
        elif cells[1] and output.shape[1] < output.shape[2] and usual.get(self.task, True):
            self.evidence = Evidence.SHAPES

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        rows = b.transpose(outputs[0], (0, 2, 1)) if self._axis == 1 else outputs[0]
        box, scores, extra = columns(b, rows, 4, self.classes)
        return self._rows(b, size, points(b, box) if self.oriented else corners(b, *columns(b, box, 2)), scores, extra)


class Yolov8Pose(Yolov8):
    layout, task, doubt = "yolov8-pose", "pose", Head.doubt


class Yolov8Oriented(Yolov8):
    layout, task, doubt = "yolov8-obb", "obb", Head.doubt


class EndToEnd(_Ultralytics):
    """Rows of corners, a score and a class: from YOLOv10 and YOLO26, or after an export's own NMS."""

    layout, overlap = "end2end", None
    doubt = "if its rows have a centre and a size in fractions, give --layout rt-detr"

    def __init__(self, model: Model) -> None:
        _, rows, width = self._read(model).shape
        if self.task == "pose" and not model.stated.keypoints and width > 6 and not width % 3:
            self._extra = width - 6
        require(width == 6 + self._extra, "it takes rows of a box, a score and a class")
        chosen = all(grid(model.size, n) is None for n in (rows, rows // 3 * (not rows % 3)))
        if self._stated and (chosen or model.stated.suppressed):
            self.evidence = Evidence.METADATA
        elif chosen and (self.task == "detect" or self._extra == math.prod(_COCO_KEYPOINTS)):
            self.evidence = Evidence.SHAPES

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        box, score, kind, extra = columns(b, filled(b, 1, *outputs)[0], 4, 1, 1)
        return self._rows(b, size, points(b, box), score, extra)._replace(classes=kind)


class EndToEndPose(EndToEnd):
    layout, task, doubt = "end2end-pose", "pose", Head.doubt


class EndToEndOriented(EndToEnd):
    """Its rows start with the centre and the size."""

    layout, task, doubt = "end2end-obb", "obb", Head.doubt
