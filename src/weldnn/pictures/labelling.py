"""`Classifier`, which labels a picture, and `Segmenter`, which labels each of its pixels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.builder import Builder
from weldnn.graph.core import Value
from weldnn.graph.ops.heads import BackToPicture, BestClasses, ClassOfPixel
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.types import Array, Shape
from weldnn.net import load
from weldnn.net.signature import Chained
from weldnn.pictures.model import Labels, last_step
from weldnn.pictures.pipeline import Part, Pipeline, opened, whole_number


@dataclass(frozen=True, eq=False)
class Classes:
    """A picture's likeliest classes, best first."""

    scores: Array
    classes: Array
    labels: list[str]


def classifies(output: Value) -> bool:
    return output.dtype.kind == "f" and output.type.size == max(output.shape, default=0)


def segments(output: Value) -> bool:
    return output.shape[:1] == (1,) and output.rank in ((4,) if output.dtype.kind == "f" else (3, 4))


def _gives_probabilities(output: Value) -> bool:
    op = last_step(output)
    return op == Map("sigmoid") or (isinstance(op, Softmax) and not op.log)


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
        batch: int = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if not classifies(output := source.only_output("a classifier")):
            raise ModelError(f"the output {source.describe_outputs()} is not one score for each class")
        self.labels = source.labels(labels, output.type.size)
        op = BestClasses(output.type.size, whole_number(top, "top"), not _gives_probabilities(output))
        graph = source.followed_by(op, source.graph.outputs.values(), ("scores", "classes"))
        super().__init__(source, graph, preprocessing, source.implied("crop"), batch, **options)

    def _results(self, outputs: dict[str, Array], shapes: list[Shape]) -> list[Classes]:
        pairs = zip(outputs["scores"], outputs["classes"], strict=True)
        return [Classes(scores, classes, [self.labels[i] for i in classes.tolist()]) for scores, classes in pairs]


class Segmenter(Pipeline[Array]):
    """Gives a picture's mask: an array (height, width) of classes. The arguments are as for `Detector`."""

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        labels: Labels = None,
        preprocessing: Preprocessing | None = None,
        batch: int = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if not segments(output := source.only_output("a segmenter")):
            raise ModelError(f"the output {source.describe_outputs()} is not a map of classes or of their scores")
        if preprocessing and preprocessing.fit == "crop":
            raise InputError('with the fit "crop", part of the picture would have no classes')
        channels_last = source.channels_last and output.shape[2:] != source.size
        count = max(2, output.shape[3 if channels_last else 1]) if output.dtype.kind == "f" else 0
        self.labels = source.labels(labels, count, background=True)
        dtype = np.dtype(np.uint8 if 0 < count <= 256 else np.int32)
        op = ClassOfPixel(source.size, channels_last, 0.5 if _gives_probabilities(output) else 0.0, dtype)
        graph = source.followed_by(op, source.graph.outputs.values(), ["classes"])
        super().__init__(source, graph, preprocessing, source.implied("stretch"), batch, **options)
        b = Builder()
        inputs = b.input("classes", (None, *source.size), dtype), b.input("like", (0, None, None), np.uint8)
        self._last = load(b.build({"mask": b.apply(BackToPicture(self.preprocessing), *inputs)}), device=self.device)

    def _runs(self, pictures: list[Array]) -> list[list[Array]]:
        return [list(alike) for _, alike in itertools.groupby(pictures, np.shape)]

    def _feeds(self, part: Part) -> Any:
        like = np.empty((0, *part[0].shape[1:3]), np.uint8)
        return {"classes": Chained(self._net, [super()._feeds(part)]), "like": like}

    def _results(self, outputs: dict[str, Array], shapes: list[Shape]) -> list[Array]:
        return list(outputs["mask"])
