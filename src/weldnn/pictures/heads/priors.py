"""SSD and YuNet."""

from typing import Any

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.ops.ssd import DetectionOutput
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Shape, Unsupported, require
from weldnn.pictures.evidence import Evidence, last_step
from weldnn.pictures.heads.base import COCO_CLASSES, Head, Rows, boxes_and_scores, columns, corners, grid, points
from weldnn.pictures.heads.listed import of_each_picture
from weldnn.pictures.model import Model


class Ssd(Head):
    """Caffe's DetectionOutput; or corners in fractions, and scores with the background first."""

    layout, usual, background = "ssd", Preprocessing(mean=127.5, std=127.5), True
    doubt = (
        "it may give offsets from priors, which --task raw leaves to you; for corners in pixels, give --layout yolo-nas"
    )

    def __init__(self, model: Model) -> None:
        last: list[Any] = [y.node and y.node.op for y in model.graph.outputs.values()]
        if len(last) == 1 and isinstance(last[0], DetectionOutput):
            self.reads, self.classes, self.evidence = list(model.outputs), last[0].classes, Evidence.METADATA
            self.overlap, self.checked = None, False
            return
        self.reads = boxes_and_scores(model)
        self.classes = (scores := model.outputs[self.reads[1]]).shape[2]
        require(self.classes > 1, "it takes a class beside the background")
        if isinstance(last_step(scores), Softmax):
            self.evidence = Evidence.STEPS
        elif self.classes != COCO_CLASSES:  # Those leave no room for a background.
            self.evidence = Evidence.SHAPES

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        if len(outputs) == 2:
            return Rows(points(b, outputs[0]) * np.array(size[::-1], float), b.slice(outputs[1], 2, 1, None))
        picture, classes, scores, box = columns(b, b.reshape(outputs[0], (1, -1, 7)), 1, 1, 1)
        return Rows(points(b, box) * np.array(size[::-1], float), of_each_picture(b, batch, picture, scores), classes)


class YuNet(Head):
    """Faces with five landmarks: for each of three strides a score, an objectness, a box and the points."""

    layout, usual, overlap = "yunet", Preprocessing(fit="corner", std=1, bgr=True, fill=0), 0.3
    evidence, classes, names, keypoints = Evidence.STEPS, 1, ("face",), 2
    reads = tuple(f"{part}_{stride}" for part in ("cls", "obj", "bbox", "kps") for stride in (8, 16, 32))

    def __init__(self, model: Model) -> None:
        require(set(self.reads) <= set(model.outputs), "it takes YuNet's outputs")

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        scores, objectness, box, landmarks = (b.concat(outputs[at : at + 3], 1) for at in range(0, 12, 3))
        if (cells := grid(size, box.shape[1])) is None:
            raise Unsupported(f"{box.shape[1]} rows are no grids of an input of {size}")
        centres, sizes = columns(b, box, 2)
        placed = corners(b, centres, b.map("exp", sizes)), points(b, landmarks)
        boxes, keypoints = ((x + cells[:, None, :2]) * cells[:, None, 2:] for x in placed)
        scores, objectness = (b.activation(x, "clip", floor=0.0, ceiling=1.0) for x in (scores, objectness))
        return Rows(boxes, b.map("sqrt", scores * objectness), keypoints=keypoints)
