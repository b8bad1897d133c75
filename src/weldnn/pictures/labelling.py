"""`Classifier`, which labels a picture, and `Segmenter`, which labels each of its pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Value
from weldnn.graph.ops.heads import BestClasses, ClassOfPixel
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.preprocessing import SHOWN, Preprocessing
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.types import Array
from weldnn.pictures.model import Labels, last_step
from weldnn.pictures.pipeline import Pipeline, opened, whole_number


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
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if not classifies(output := source.only_output("a classifier")):
            raise ModelError(f"the output {source.describe_outputs()} is not one score for each class")
        self.labels = source.labels(labels, output.type.size)
        self._names = np.array(self.labels, object)
        op = BestClasses(output.type.size, whole_number(top, "top"), not _gives_probabilities(output))
        graph = source.followed_by(op, source.graph.outputs.values(), ("scores", "classes"))
        super().__init__(source, graph, preprocessing, source.implied("crop"), batch, **options)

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
