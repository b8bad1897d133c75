"""`Detector`, and the kinds of output that it knows."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.formats.darknet.ops import DecodeBoxes
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.heads import RESULTS, BestBoxes, grid
from weldnn.graph.ops.preprocessing import SHOWN, Preprocessing
from weldnn.graph.ops.ssd import DetectionOutput
from weldnn.graph.types import FLOAT32, INT32, Array
from weldnn.pictures.model import Labels, Model
from weldnn.pictures.pipeline import Pipeline, opened, whole_number

LAYOUTS = {
    "darknet": Preprocessing(),
    "ssd": Preprocessing(mean=127.5, std=127.5),
    "yolox": Preprocessing(fit="corner", std=1, bgr=True),
    "yolov5": Preprocessing(fit="letterbox"),
    "yolov8": Preprocessing(fit="letterbox"),
}
"""Each kind of output, with the preprocessing that is usual for it."""


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one picture, best first."""

    boxes: Array
    """(n, 4): left, top, right and bottom in the picture's pixels."""
    scores: Array
    classes: Array
    labels: list[str]
    candidates: int
    """How many boxes passed the threshold, before NMS."""

    def __len__(self) -> int:
        return len(self.scores)


def _made_by(model: Model, kind: type) -> bool:
    return all(value.node and isinstance(value.node.op, kind) for value in model.graph.outputs.values())


def _fits(model: Model, layout: str) -> bool:
    shapes = [value.shape for value in model.outputs.values()]
    if layout == "ssd" and _made_by(model, DetectionOutput):
        return len(shapes) == 1
    if any(len(shape) != 3 or shape[0] != 1 for shape in shapes):
        return False
    rows, columns = [shape[1] for shape in shapes], [shape[2] for shape in shapes]
    if layout == "ssd":
        return len(shapes) == 2 and rows[0] == rows[1] and 4 in columns and min(columns) > 1
    if layout == "yolov8":
        return len(shapes) == 1 and rows[0] > 4
    return len(set(columns)) == 1 and columns[0] > 5 and (layout != "yolox" or grid(model.size, sum(rows)) is not None)


def layout_of(model: Model) -> str | None:
    """By the last layers or, in an exported model, by which axis has an entry for each cell of its feature maps."""
    shape = (*next(iter(model.outputs.values())).shape, 0, 0, 0)
    alone = len(model.outputs) == 1
    signs = {
        "darknet": _made_by(model, DecodeBoxes),
        "ssd": True,
        "yolov8": grid(model.size, shape[2]) is not None and shape[1] < shape[2],
        "yolox": alone,
        "yolov5": alone and shape[1] % 3 == 0 and grid(model.size, shape[1] // 3) is not None,
    }
    return next((layout for layout, sign in signs.items() if sign and _fits(model, layout)), None)


class Detector(Pipeline[Detections]):
    """Finds objects.

    Args:
        model, weights, options: As for `weldnn.load`.
        labels: The classes' names, or a file with one on each line.
        layout: "darknet", "ssd", "yolox", "yolov5" or "yolov8". By default the outputs show it.
        threshold: A box needs a score above this.
        overlap: Of two boxes of a class whose intersection over union is above this, the worse is dropped.
        capacity: The most boxes of a picture that NMS takes. If there are more, it takes the best and warns.
        batch: The most pictures that run at once. With None, as many as suit the device.
        decoder: With "auto" a GPU decodes the JPEG files that it can, and with "cpu" none.
    """

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        labels: Labels = None,
        preprocessing: Preprocessing | None = None,
        layout: str | None = None,
        threshold: float = 0.25,
        overlap: float = 0.45,
        capacity: int = 1024,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        for name, value in ("threshold", threshold), ("overlap", overlap):
            if not (isinstance(value, int | float | np.number) and 0 <= value <= 1):
                raise InputError(f"{name} must be from 0 to 1, not {value!r}")
        if layout not in (None, *LAYOUTS):
            raise InputError(f"layout {layout!r} is none of {', '.join(LAYOUTS)}")
        source = opened(model, weights, preprocessing, options)
        found = layout or layout_of(source)
        if found is None or not _fits(source, found):
            raise ModelError(
                f"the outputs {source.describe_outputs()} do not fit the layout {layout or ' or '.join(LAYOUTS)}"
            )
        self.layout, self._threshold, self._capacity = found, float(threshold), whole_number(capacity, "capacity")
        self._suppressed = _made_by(source, DetectionOutput)
        graph, classes = self._graph(source, float(overlap))
        self.labels = source.labels(labels, classes, background=found == "ssd")
        self._names = np.array(self.labels, object)
        implied = source.implied("stretch") if source.darknet else LAYOUTS[found]
        super().__init__(source, graph, preprocessing, implied, batch, **options)

    def _graph(self, model: Model, overlap: float) -> tuple[Graph, int]:
        """The network with its decoding and NMS, and the number of classes."""
        outputs: list[Any] = list(model.graph.outputs.values())
        if self._suppressed:
            return model.graph, outputs[0].node.op.classes
        shapes = [value.shape for value in model.outputs.values()]
        if self.layout == "ssd":
            if shapes[1][2] == 4 and (shapes[0][2] != 4 or "box" in list(model.outputs)[1].lower()):
                outputs, shapes = outputs[::-1], shapes[::-1]
            classes = shapes[1][2]
        else:
            classes = shapes[0][1] - 4 if self.layout == "yolov8" else shapes[0][2] - 5
        if _made_by(model, DecodeBoxes):  # The cfg's own threshold would hide the scores between it and a lower one.
            nodes = [replace(x.node, op=replace(x.node.op, threshold=0), outputs=(Value(None),)) for x in outputs]
            outputs = [node.outputs[0] for node in nodes]
        else:
            nodes = list[Node]()
        op = BestBoxes(self.layout, model.size, self._threshold, overlap, self._capacity)
        graph = model.followed_by(op, outputs, RESULTS)
        return replace(graph, nodes=[*graph.nodes[:-1], *nodes, graph.nodes[-1]]).pruned(), classes

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Detections]:
        results: list[Any] = [None] * len(table)
        for index, (height, width, top, rows, left, columns) in enumerate(table[:, SHOWN:].tolist()):
            if height:
                boxes, scores, classes, candidates = (self._packed if self._suppressed else self._kept)(outputs, index)
                (down, across), x, y = self._model.size, width / columns, height / rows
                moves = [[across * x, down * y] * 2, [left * x, top * y] * 2, [width, height] * 2]
                scale, shift, limit = np.array(moves, FLOAT32)  # From fractions of the input to the picture's pixels.
                boxes = np.minimum(np.maximum(boxes * scale - shift, 0), limit)
                results[index] = Detections(boxes, scores, classes, self._names.take(classes).tolist(), candidates)
        return results

    def _kept(self, outputs: dict[str, Array], index: int) -> tuple[Array, Array, Array, int]:
        boxes, scores, classes, kept, candidates = [outputs[name][index] for name in RESULTS]
        if scores[0] != scores[0]:  # NaN ranks first.
            message = (
                "some of the model's scores are NaN, so boxes may be missing; a layer may overflow in this precision"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if candidates > self._capacity:
            message = (
                f"more than {self._capacity} boxes passed the threshold, and NMS took only the best; raise capacity="
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        rows = kept.nonzero()[0]
        boxes = boxes.take(rows, 0)
        if self.layout == "ssd" and (boxes[:, 2:] < boxes[:, :2]).any():
            message = "some boxes end before they start: the model may give offsets from priors, and not corners"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return boxes, scores.take(rows), classes.take(rows) + (self.layout == "ssd"), int(candidates)

    def _packed(self, outputs: dict[str, Array], index: int) -> tuple[Array, Array, Array, int]:
        """One picture's rows from a DetectionOutput layer, which has done its own NMS."""
        rows = next(iter(outputs.values())).reshape(-1, 7)
        rows = rows[(rows[:, 0] == index) & (rows[:, 2] > self._threshold)]
        return rows[:, 3:], rows[:, 2].copy(), rows[:, 1].astype(INT32), len(rows)
