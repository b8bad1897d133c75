"""What a detector's head declares: how it is recognised, its usual preprocessing, and its decoding as graph nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from weldnn.graph.core import Graph, Value
from weldnn.graph.counts import capacity, same
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array, Shape, require
from weldnn.pictures.evidence import Evidence
from weldnn.pictures.model import FREE, Model

COCO_CLASSES = 80


class Rows(NamedTuple):
    """A head's candidates, each part as (pictures, rows, ...) in float32. Positions are in the input's pixels."""

    boxes: Value
    """The two corners (..., 2, 2); with `angles`, the centre and the size."""
    scores: Value
    """One for each class or, with `classes`, one."""
    classes: Value | None = None
    objectness: Value | None = None
    """A factor that the scores do not include yet."""
    keypoints: Value | None = None
    """(..., points, 2 or 3)."""
    angles: Value | None = None
    coefficients: Value | None = None
    """Of the prototypes that `Head.maps` names."""


class Head(ABC):
    """Making one reads a model in this layout, or raises `Unsupported`."""

    layout: ClassVar[str]
    doubt: ClassVar[str] = "it may have another head"
    """The likely cause, if the results make no sense."""

    evidence = Evidence.POSSIBLE
    reads: Sequence[str]
    """The outputs that `decode` takes."""
    usual = Preprocessing(fit="letterbox")
    overlap: float | None = 0.45
    """The usual one for NMS, or None if the model's boxes need none."""
    classes = 0
    """How many, if the model shows it."""
    names: tuple[str, ...] = ()
    background = False
    """Whether class 0 is nothing, and has no score."""
    keypoints = 0
    """How many numbers each has."""
    oriented = False
    maps = ""
    """The output that masks come from: prototypes (pictures, n, height, width), or a map for each row."""
    prototypes = True
    maps_last = False
    """Whether the prototypes have their channels last."""
    checked = True
    """Whether the boxes might be misread."""

    @abstractmethod
    def __init__(self, model: Model) -> None: ...

    @abstractmethod
    def decode(self, b: Tracer, size: Shape, batch: int, *outputs: Value) -> Rows:
        """`size` is the input's height and width. The outputs are in float32."""

    def graph(self, model: Model) -> Graph:
        return model.graph


def of_rank(model: Model, rank: int) -> dict[str, Shape]:
    """The outputs that have this rank and a picture's results."""
    return {name: y.shape for name, y in model.outputs.items() if y.rank == rank and y.shape[0] in (1, FREE)}


def boxes_and_scores(model: Model) -> tuple[str, str]:
    """The model's two outputs: (1, rows, 4) and (1, rows, classes). transformers' exports may add hidden states."""
    named = model.named("^(pred_)?logits$|^pred_boxes$")
    names = named if len(named) == 2 else list(model.outputs)
    shapes = {name: shape for name, shape in of_rank(model, 3).items() if name in names}
    require(len(shapes) == len(names) == 2 and not model.counted, "it takes two outputs")
    boxes, scores = sorted(shapes, key=lambda name: (shapes[name][2] != 4, name not in model.named("box|dets")))
    require(shapes[boxes][1:] == (shapes[scores][1], 4), "it takes boxes and scores")
    return boxes, scores


def grid(size: Shape, rows: int) -> Array | None:
    """Column, row and stride of each cell of the feature maps from stride 8 up, if they have this many cells."""
    cells = np.empty((0, 3), FLOAT32)
    for stride in 8, 16, 32, 64:
        down, across = np.indices([-(-n // stride) for n in size]).reshape(2, -1)
        cells = np.concatenate([cells, np.stack([across, down, np.full_like(down, stride)], 1)])
        if len(cells) == rows:
            return cells
    return None


def columns(b: Tracer, x: Value, *widths: int) -> list[Value]:
    """The last axis in parts of these widths, and the rest."""
    ends = np.cumsum([0, *widths]).tolist()
    return [b.slice(x, -1, start, end) for start, end in zip(ends, [*ends[1:], None], strict=True)]


def points(b: Tracer, x: Value, each: int = 2) -> Value:
    return b.reshape(x, (*x.shape[:2], x.shape[2] // each, each))


def corners(b: Tracer, centres: Value, sizes: Value) -> Value:
    return points(b, centres) + points(b, sizes) * np.array([[-0.5], [0.5]])


def filled(b: Tracer, axis: int, *values: Value) -> list[Value]:
    """With zeros after them on an axis whose size may depend on the data, up to one length that does not."""
    length = max(1, *(capacity(x.shape[axis]) for x in values))
    pads = ([(0, length - n if index == axis else 0) for index, n in enumerate(x.shape)] for x in values)
    return [x if same(x.shape[axis], length) else b.pad(x, more) for x, more in zip(values, pads, strict=True)]
