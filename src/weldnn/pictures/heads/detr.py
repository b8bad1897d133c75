"""Transformers that give a box for each query, as a centre and a size in fractions, and need no NMS."""

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.ops.detection import TopK
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Shape, require
from weldnn.pictures.evidence import Evidence, gives_probabilities
from weldnn.pictures.heads.base import COCO_CLASSES, Head, Rows, boxes_and_scores, columns, corners, grid, of_rank
from weldnn.pictures.model import Model

_IMAGENET = Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375), antialias=True)
_WITH_SOFTMAX = "detr", "yolos", "table-transformer"


def _boxes(b: Tracer, size: Shape, box: Value) -> Value:
    return corners(b, *columns(b, box, 2)) * np.array(size[::-1], float)


def _softmax_is_used(model: Model, logits: Value) -> tuple[Evidence, bool | None]:
    """Which of the two heads gives these logits. Only those with a sigmoid sample their maps at points."""
    stated, (_, queries, width) = model.stated, logits.shape
    if stated.task == "detect" and stated.family:
        return Evidence.METADATA, stated.family in _WITH_SOFTMAX or len(stated.names) == width - 1
    if not model.named("logits") and model.named("^(dets|labels)$") != list(model.outputs):
        return Evidence.POSSIBLE, None
    if any(getattr(node.op, "op_type", "") == "GridSample" for node in model.graph.nodes):
        return Evidence.STEPS, False
    return Evidence.STEPS, {100: True if width != COCO_CLASSES else None, 300: False}.get(queries)


class Detr(Head):
    """Logits for a softmax, whose last class is "no object"."""

    layout, usual, overlap = "detr", _IMAGENET, None

    def __init__(self, model: Model) -> None:
        self.reads = boxes_and_scores(model)
        self.classes = (logits := model.outputs[self.reads[1]]).shape[2] - 1
        require(self.classes, "it takes a class beside the last")
        (evidence, softmax), self._logits = _softmax_is_used(model, logits), not gives_probabilities(logits)
        self.evidence = Evidence.POSSIBLE if softmax is False else evidence

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        box, scores = outputs
        return Rows(_boxes(b, size, box), b.slice(b.softmax(scores) if self._logits else scores, 2, 0, -1))


class RtDetr(Head):
    """Logits for a sigmoid, of which as many count as there are queries. Ultralytics' exports have one output: the box
    with the classes' scores, or with one score and its class."""

    layout, usual, overlap = "rt-detr", Preprocessing(), None

    def __init__(self, model: Model) -> None:
        if len(model.outputs) > 1:
            self.reads = boxes_and_scores(model)
            self.classes = (logits := model.outputs[self.reads[1]]).shape[2]
            (evidence, softmax), self._logits = _softmax_is_used(model, logits), not gives_probabilities(logits)
            self.evidence = Evidence.POSSIBLE if softmax else evidence
            self.usual = _IMAGENET if model.named("^dets$") else self.usual  # RF-DETR's name.
            return
        self.reads, stated = list(shapes := of_rank(model, 3)), model.stated
        require(shapes and not model.counted and shapes[self.reads[0]][2] > 4, "it takes rows of boxes and scores")
        _, rows, width = shapes[self.reads[0]]
        ranks = any(getattr(node.op, "op_type", "") == "TopK" for node in model.graph.nodes[-40:])
        self.classes = 0 if width == 6 and (len(stated.names) != 2 or ranks) else width - 4
        unranked = self.classes == len(stated.names) and rows > width and grid(model.size, rows) is None
        if stated.ultralytics == "detect" and (stated.family or (unranked and not stated.suppressed)):
            self.evidence = Evidence.METADATA

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        if len(outputs) == 1:
            box, rest = columns(b, outputs[0], 4)
            scores, classes = (rest, None) if self.classes else columns(b, rest, 1)
            return Rows(_boxes(b, size, box), scores, classes)
        box, scores = outputs
        scores = b.reshape(b.map("sigmoid", scores) if self._logits else scores, (batch, -1, 1))
        scores, order = b.apply_many(TopK(1, box.shape[1]), [scores], 2)
        query = order / self.classes
        classes = b.cast(order - query * self.classes, FLOAT32)
        return Rows(_boxes(b, size, b.apply(Gather(1), box, query)), scores, classes)
