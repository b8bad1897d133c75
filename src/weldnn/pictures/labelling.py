"""`Classifier`, which labels a picture, and `Segmenter`, which labels each of its pixels."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Value
from weldnn.graph.ops.heads import BestClasses, ClassOfPixel
from weldnn.graph.ops.preprocessing import SHOWN, Preprocessing
from weldnn.graph.trace import Tracer
from weldnn.graph.types import Array, Shape
from weldnn.pictures.evidence import Evidence, gives_probabilities
from weldnn.pictures.model import Labels, Model, followed_by
from weldnn.pictures.pipeline import Ending, Pipeline, opened, whole_number


@dataclass(frozen=True, eq=False)
class Classes:
    """A picture's likeliest classes, best first."""

    scores: Array
    classes: Array
    labels: list[str]


class MapShape(NamedTuple):
    channels: int
    size: Shape
    channels_last: bool


def is_vector(output: Value) -> bool:
    return output.dtype.kind == "f" and output.type.size == max(output.shape, default=0) > 0


def may_be_features(vector: Value) -> bool:
    """Whether it is as wide as layers are made, and as lists of classes seldom are."""
    return vector.type.size >= 128 and not vector.type.size % 64


def map_shape(model: Model, output: Value) -> MapShape | None:
    if model.counted or output.shape[:1] != (1,) or output.rank not in (3, 4):
        return None
    if output.rank == 3:
        return MapShape(1, output.shape[1:], False)
    first, last = MapShape(output.shape[1], output.shape[2:], False), MapShape(output.shape[3], output.shape[1:3], True)
    if not model.channels_last:
        return first
    skew = [abs(math.log(one.size[0] * model.size[1] / (one.size[1] * model.size[0]))) for one in (first, last)]
    return first if skew[0] < skew[1] or first.size == model.size else last


def is_dense(model: Model, shape: MapShape) -> bool:
    """A coarser map, or one of another form than the input's, is more likely a detector's raw head."""
    ratios = sorted(n / own for n, own in zip(shape.size, model.size, strict=True))
    return ratios[0] >= 1 / 8 and ratios[1] < 1.5 * ratios[0] and not is_vector(next(iter(model.outputs.values())))


def whole_picture(model: Model, given: Preprocessing | None, what: str) -> Preprocessing:
    """The caller's settings, for a result that covers the picture: a crop that the model states is left out."""
    given = given or Preprocessing()
    if given.fit == "crop" or (given.crop or 1) < 1:
        raise InputError(f"with a crop, part of the picture would have no {what}")
    return replace(given, crop=1, fit=given.fit or ("stretch" if model.stated.preprocessing.fit == "crop" else None))


class Classifier(Pipeline[Classes]):
    """Gives the `top` classes of a picture with their probabilities. The other arguments are as for `Detector`."""

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        labels: Labels = None,
        preprocessing: Preprocessing | None = None,
        top: int = 5,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if not is_vector(output := source.only_output("a classifier")):
            raise ModelError(f"the output {source.describe_outputs()} is not one score for each class")
        self.labels = source.labels(labels, output.type.size)
        self._names = np.array(self.labels, object)
        unsure = source.stated.ultralytics or source.counted or source.named("prob")
        logits = False if gives_probabilities(output) else None if unsure else True
        op = BestClasses(output.type.size, whole_number(top, "top"), logits)
        graph = followed_by(source.graph, op, source.graph.outputs.values(), ("scores", "classes"))
        super().__init__(source, Ending(graph), preprocessing, source.implied("crop"), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        output, *others = model.outputs.values()
        if others or model.counted or not is_vector(output):
            return Evidence.UNFIT
        if len(model.stated.names) == output.type.size > 2:
            return Evidence.METADATA
        if gives_probabilities(output) or model.named("logit|class|prob|score"):
            return Evidence.STEPS
        return Evidence.STEPS if model.stated.ultralytics == "classify" else Evidence.SHAPES

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Classes]:
        classes = outputs["classes"][: len(table)]
        return list(map(Classes, outputs["scores"], classes, self._names.take(classes).tolist()))


class Segmenter(Pipeline[Array]):
    """Gives a picture's mask: an array (height, width) of classes. The arguments are as for `Detector`."""

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        labels: Labels = None,
        preprocessing: Preprocessing | None = None,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if source.stated.ultralytics == "segment" and len(source.outputs) > 1:
            raise ModelError("the model gives a mask for each object, so it is for a Detector, or --task detect")
        if not (shape := map_shape(source, output := source.only_output("a segmenter"))):
            raise ModelError(f"the output {source.describe_outputs()} is not a map of classes or of their scores")
        given = whole_picture(source, preprocessing, "classes")
        count = max(2, shape.channels) if output.dtype.kind == "f" else 0
        self.labels = source.labels(labels, count, background=True)
        dtype = np.dtype(np.uint8 if 0 < count <= 256 else np.int32)
        op = ClassOfPixel(source.size, shape.channels_last, 0.5 if gives_probabilities(output) else 0.0, dtype)
        ending = Ending(source.graph)
        ending.add(partial(_classes, op), ending.outputs.values(), "classes")
        super().__init__(source, ending, given, source.implied("stretch"), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        output, *others = model.outputs.values()
        if others or not (shape := map_shape(model, output)):
            return Evidence.UNFIT
        if model.stated.task == "segment" or (model.darknet and is_dense(model, shape)):
            return Evidence.METADATA
        if not is_dense(model, shape) or min(np.divide(shape.size, model.size)) > 1.5:
            return Evidence.POSSIBLE
        if output.dtype.kind != "f" or len(model.stated.names) == shape.channels or model.named("mask|seg|logit"):
            return Evidence.STEPS
        if gives_probabilities(output) and not model.named("depth|disp|heat|density"):
            return Evidence.STEPS
        return Evidence.SHAPES

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Array]:
        """Each of a picture's pixels takes the class of the input pixel that it fell in."""
        masks = []
        for classes, (*size, top, rows, left, columns) in zip(
            outputs["classes"], table[:, SHOWN:].tolist(), strict=False
        ):
            sides = zip(size, (top, left), (rows, columns), strict=True)
            down, across = (start + (2 * np.arange(n) + 1) * length // (2 * n) for n, start, length in sides)
            masks.append(classes.take(across, 1).take(down, 0))
        return masks


def _classes(op: ClassOfPixel, b: Tracer, table: Value, size: Shape, x: Value) -> Value:
    return b.apply(replace(op, size=size), b.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x)
