"""`Classifier`, which labels a picture, and `Segmenter`, which labels each of its pixels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.builder import Builder
from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.detection import TopK
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.ops.resample import Take
from weldnn.graph.types import FLOAT32, INT32, Array, DType, Shape
from weldnn.net import load
from weldnn.signature import Through
from weldnn.vision._model import Labels, last_step
from weldnn.vision._pipeline import Part, Pipeline, opened, whole_number
from weldnn.vision._preprocessing import Preprocessing, spans

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer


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


@dataclass(frozen=True)
class BestClasses(Composite):
    classes: int
    top: int
    logits: bool

    def expand(self, b: Tracer, output: Value) -> tuple[Value, Value]:
        scores = b.cast(b.reshape(output, (-1, self.classes)), FLOAT32)
        if self.logits:
            scores = b.softmax(scores) if self.classes > 1 else b.map("sigmoid", scores)
        best, classes = b.apply_many(TopK(1, min(self.top, self.classes)), [scores], 2)
        return best, b.cast(classes, INT32)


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


@dataclass(frozen=True)
class ClassOfPixel(Composite):
    """Scores (batch, classes, height, width) to a class for each pixel of the network's input."""

    size: Shape
    channels_last: bool
    boundary: float
    """With a single channel, the score above which a pixel has class 1."""
    dtype: DType

    def expand(self, b: Tracer, x: Value) -> Value:
        if x.dtype.kind != "f":  # The model has chosen.
            return b.resize(b.cast(b.reshape(x, (x.shape[0], *self._sides(x))), self.dtype), sizes=self.size)
        x = b.cast(b.transpose(x, (0, 3, 1, 2)) if self.channels_last else x, FLOAT32)
        x = b.resize(x, sizes=self.size, mode="linear")
        classes = x > self.boundary if x.shape[1] == 1 else b.reduce(x, "argmax", [1])
        return b.reshape(b.cast(classes, self.dtype), (x.shape[0], *self.size))

    def _sides(self, x: Value) -> Shape:
        return x.shape[1:3] if x.shape[3:] == (1,) else x.shape[-2:]


@dataclass(frozen=True)
class BackToPicture(Composite):
    """Each of a picture's pixels takes the class of the input pixel that it fell in. `like` only has the size."""

    settings: Preprocessing

    def expand(self, b: Tracer, classes: Value, like: Value) -> Value:
        sides = zip(like.shape[1:], spans(self.settings, like.shape[1:]), strict=True)
        tables = [span.start + (2 * np.arange(n) + 1) * span.length // (2 * n) for n, span in sides]
        return b.apply(Take((1, 2)), classes, *(b.constant(table, INT32) for table in tables))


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
        return {"classes": Through(self._net, [super()._feeds(part)]), "like": like}

    def _results(self, outputs: dict[str, Array], shapes: list[Shape]) -> list[Array]:
        return list(outputs["mask"])
