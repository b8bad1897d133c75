"""Darknet's YOLO and its descendants whose rows have an objectness; and YOLO-NAS."""

from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.formats.darknet.ops import DecodeBoxes
from weldnn.graph.core import Graph, Value
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.ops.shape import Concat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Shape, Unsupported, require
from weldnn.pictures.evidence import Evidence, last_nodes, last_step, last_steps, parts
from weldnn.pictures.heads.base import Head, Rows, boxes_and_scores, columns, corners, grid, of_rank, points
from weldnn.pictures.heads.ultralytics import prototypes
from weldnn.pictures.model import Model


class _WithObjectness(Head):
    """Rows of a centre, a size, an objectness and the classes' scores, in one output or in one for each map."""

    def __init__(self, model: Model) -> None:
        shapes, self._coefficients = of_rank(model, 3), prototypes(self, model)
        widths = {shape[2] - self._coefficients for shape in shapes.values()}
        require(len(widths) == 1 and min(widths) > 5 and not model.counted, "it takes rows of one width")
        self.reads, self.classes = list(shapes), min(widths) - 5
        self._rows = sum(shape[1] for shape in shapes.values())
        self.evidence = self._evidence(model, model.outputs[self.reads[0]])

    def _evidence(self, model: Model, output: Value) -> Evidence:
        raise NotImplementedError

    def _is_one_for_each_cell(self, model: Model) -> bool:
        return len(model.outputs) == 1 and grid(model.size, self._rows) is not None

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        centres, sizes, objectness, scores, rest = columns(b, b.concat(outputs, 1), 2, 2, 1, self.classes)
        boxes = self._corners(b, size, centres, sizes)
        return Rows(boxes, scores, objectness=objectness, coefficients=rest if self.maps else None)

    def _corners(self, b: Tracer, size: Shape, centres: Value, sizes: Value) -> Value:
        return corners(b, centres, sizes)


class Darknet(_WithObjectness):
    """In fractions, and with the objectness in the scores already."""

    layout, usual = "darknet", Preprocessing()

    def _evidence(self, model: Model, output: Value) -> Evidence:
        self.checked = not all(y.node and isinstance(y.node.op, DecodeBoxes) for y in model.graph.outputs.values())
        return Evidence.POSSIBLE if self.checked else Evidence.METADATA

    def graph(self, model: Model) -> Graph:
        """The cfg's own threshold would hide the scores between it and a lower one."""
        if self.checked:
            return model.graph
        outputs: dict[str, Any] = model.graph.outputs
        nodes = [replace(y.node, op=replace(y.node.op, threshold=0), outputs=(Value(None),)) for y in outputs.values()]
        made = {name: node.outputs[0] for name, node in zip(outputs, nodes, strict=True)}
        return replace(model.graph, nodes=[*model.graph.nodes, *nodes], outputs=made).pruned()

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        rows = super().decode(b, size, batch, *outputs)
        return rows._replace(boxes=rows.boxes * np.array(size[::-1], float), objectness=None)


class Yolov5(_WithObjectness):
    """Three anchors for each cell, as in YOLOv7 too."""

    layout = "yolov5"

    def _evidence(self, model: Model, output: Value) -> Evidence:
        anchored = len(self.reads) == 1 and not self._rows % 3 and grid(model.size, self._rows // 3) is not None
        return Evidence.SHAPES if anchored else Evidence.POSSIBLE


class Yolov6(_WithObjectness):
    layout = "yolov6"

    def _evidence(self, model: Model, output: Value) -> Evidence:
        """Its objectness is a constant."""
        fixed = [n for n, part in parts(output, 2)[-2:-1] if part.constant and (part.constant.array == 1).all()]
        return Evidence.STEPS if fixed == [1] and self._is_one_for_each_cell(model) else Evidence.POSSIBLE


class DecodedYolox(_WithObjectness):
    layout, usual = "yolox-decoded", Preprocessing(fit="corner", std=1, bgr=True)

    def _evidence(self, model: Model, output: Value) -> Evidence:
        decodes = Map("exp") in last_steps(output)
        return Evidence.STEPS if decodes and self._is_one_for_each_cell(model) else Evidence.POSSIBLE


class Yolox(_WithObjectness):
    """Offsets from each cell, and the logarithms of sizes, in strides."""

    layout, usual = "yolox", DecodedYolox.usual
    doubt = "if it decodes its boxes itself, give --layout yolox-decoded or yolov6"

    def _evidence(self, model: Model, output: Value) -> Evidence:
        require(grid(model.size, self._rows) is not None, "it takes a row for each cell")
        steps = last_steps(output)
        if not self._is_one_for_each_cell(model):
            return Evidence.POSSIBLE
        if not any(isinstance(op, PRODUCTS) for op in steps):
            return Evidence.SHAPES
        joins = [(node.op.axis, node.inputs) for node in last_nodes(output) if isinstance(node.op, Concat)]
        box_first = any(
            [x.shape[axis] for x in inputs[:2]] in ([4, 1], [4, self.classes + 1]) for axis, inputs in joins
        )
        return Evidence.STEPS if box_first and Map("mul") not in steps else Evidence.POSSIBLE

    def _corners(self, b: Tracer, size: Shape, centres: Value, sizes: Value) -> Value:
        if (cells := grid(size, centres.shape[1])) is None:
            raise Unsupported(f"{centres.shape[1]} rows are no grids of an input of {size}")
        return (corners(b, centres, b.map("exp", sizes)) + cells[:, None, :2]) * cells[:, None, 2:]


class YoloNas(Head):
    """Corners in pixels, and scores with no background."""

    layout, overlap = "yolo-nas", 0.7
    doubt = "if its boxes are fractions, give --layout ssd, detr or rt-detr"

    def __init__(self, model: Model) -> None:
        self.reads = boxes_and_scores(model)
        scores = model.outputs[self.reads[1]]
        self.classes = scores.shape[2]
        if grid(model.size, scores.shape[1]) is not None and last_step(scores) == Map("sigmoid"):
            self.evidence = Evidence.STEPS
        elif grid(model.size, scores.shape[1]) is not None and list(model.outputs) == list(self.reads):
            self.evidence = Evidence.SHAPES

    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        return Rows(points(b, outputs[0]), outputs[1])
