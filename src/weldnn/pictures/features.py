"""`Embedder`, `Mapper` and `RawModel`, whose results are numbers and not classes."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn.errors import ModelError
from weldnn.graph.core import Value
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.heads import Paste
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.preprocessing import SHOWN, SPANS, Preprocessing
from weldnn.graph.ops.shape import Expand
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array, Shape
from weldnn.pictures.evidence import Evidence, gives_probabilities, last_step, last_steps, origin
from weldnn.pictures.labelling import is_dense, is_vector, map_shape, may_be_features, whole_picture
from weldnn.pictures.model import Model
from weldnn.pictures.pasting import LENGTHS, Placement, elements, enough, pasted
from weldnn.pictures.pipeline import Ending, Pipeline, opened

_EMBEDDINGS = "embed|descriptor|feat", "pooler_output", "last_hidden_state"
"""Outputs' names, in the order of preference."""
_COCO_KEYPOINTS = 17


def _is_normalised(value: Value) -> bool:
    """Whether it is divided by something of its own, as by its length."""
    node = origin(value).node
    return bool(node and node.op == Map("div") and not node.inputs[1].constant)


def _has_class_token(value: Value) -> bool:
    return value.rank == 3 and value.shape[0] == 1 and math.isqrt(value.shape[1]) ** 2 != value.shape[1]


def _embedding(model: Model) -> str | None:
    fitting = [
        name for name, y in model.outputs.items() if is_vector(y) or (name == _EMBEDDINGS[-1] and _has_class_token(y))
    ]
    named = [name for pattern in _EMBEDDINGS for name in model.named(pattern) if name in fitting]
    return next(iter(named or fitting * (len(model.outputs) == 1)), None)


class Embedder(Pipeline[Array]):
    """Gives a picture's embedding: a float32 vector, as the model gives it. The arguments are as for `Detector`."""

    _fields = ("embedding",)

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        preprocessing: Preprocessing | None = None,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        if not (name := _embedding(source)):
            raise ModelError(f"the outputs {source.describe_outputs()} are not one vector; outputs= picks a tensor")
        ending = Ending(source.graph)
        ending.add(partial(_vector, not is_vector(source.outputs[name])), [ending.outputs[name]], "embedding")
        super().__init__(source, ending, preprocessing, source.implied("crop"), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        if not (name := _embedding(model)):
            return Evidence.UNFIT
        if gives_probabilities(output := model.outputs[name]) or model.named("logit"):
            return Evidence.POSSIBLE
        if name in model.named("|".join(_EMBEDDINGS)) or _is_normalised(output):
            return Evidence.STEPS
        if not may_be_features(output):
            return Evidence.POSSIBLE
        # A classifier's last layer is dense, and has nothing after it but its bias.
        steps = [op for op in last_steps(origin(output)) if op != Map("add")]
        has_weights = any(isinstance(op, PRODUCTS) for op in steps)
        return Evidence.STEPS if has_weights and not isinstance(steps[0], PRODUCTS) else Evidence.SHAPES

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Array]:
        return [vector.copy() for vector in outputs["embedding"][: len(table)]]


def _vector(first_token: bool, b: Tracer, table: Value, size: Shape, x: Value) -> Value:
    return b.cast(b.reshape(b.slice(x, 1, 0, 1) if first_token else x, (table.shape[0], -1)), FLOAT32)


class Mapper(Pipeline[Array]):
    """Gives a depth or heat map at its picture's size: float32 (height, width), or (maps, height, width) for several.

    The arguments are as for `Detector`.
    """

    _fields, _most_batch = ("map",), 8

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        preprocessing: Preprocessing | None = None,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        output = source.only_output("a map")
        if output.dtype.kind != "f" or not (shape := map_shape(source, output)):
            raise ModelError(f"the output {source.describe_outputs()} is not a map of numbers")
        ending, self._maps = Ending(source.graph), shape.channels
        (maps,) = ending.outputs.values()
        room = ending.add(partial(_room_for_maps, shape.channels), [], "room")
        ending.add(partial(_maps, shape.channels, shape.channels_last), [maps, *room], "values")
        given = whole_picture(source, preprocessing, "values")
        super().__init__(source, ending, given, source.implied("stretch"), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        output, *others = model.outputs.values()
        if others or output.dtype.kind != "f" or not (shape := map_shape(model, output)):
            return Evidence.UNFIT
        if model.stated.task == "map":
            return Evidence.METADATA
        if not is_dense(model, shape):
            return Evidence.POSSIBLE
        # A depth network ends in a ReLU, which a mask's logits cannot.
        if model.named("depth|disp|heat|density") or (
            shape.channels == 1 and last_step(output) == Map("max") and not gives_probabilities(output)
        ):
            return Evidence.STEPS
        return Evidence.SHAPES if shape.channels in (1, _COCO_KEYPOINTS) else Evidence.POSSIBLE

    def _results(self, outputs: dict[str, Array], table: Array) -> list[Array]:
        sizes = table[:, SHOWN:SPANS]
        parts = np.split(outputs["values"], np.cumsum(sizes.prod(1) * self._maps))
        return [
            x.reshape((self._maps,) * (self._maps > 1) + tuple(size))
            for x, size in zip(parts, sizes.tolist(), strict=False)
        ]


def _whole(b: Tracer, placement: Placement, count: int) -> Value:
    regions = b.pad(b.flatten(placement.size, 2), [(0, 0), (0, 0), (2, 0)])
    return b.apply(Expand((regions.shape[0], count, 4)), regions)


def _room_for_maps(count: int, b: Tracer, table: Value, size: Shape) -> Value:
    needed = elements(b, _whole(b, Placement.of(b, table), count), bits=False)
    return enough(b, b.reduce(b.cast(needed, FLOAT32), "sum"), LENGTHS)


def _maps(count: int, channels_last: bool, b: Tracer, table: Value, size: Shape, x: Value, room: Value) -> Value:
    op, placement = Paste(LENGTHS[int(b.known(room).item())]), Placement.of(b, table)
    x = b.cast(b.transpose(x, (0, 3, 1, 2)) if channels_last else x, FLOAT32)
    maps = b.reshape(x, (-1, *x.shape[-2:]))
    return pasted(b, op, maps, np.arange(maps.shape[0]), _whole(b, placement, count), placement, size)[0]


@dataclass(frozen=True, eq=False)
class RawOutputs:
    """A model's outputs for one picture. A point of the input lies at `point * scale + offset` in the picture."""

    outputs: dict[str, Array]
    scale: tuple[float, float]
    offset: tuple[float, float]

    def to_picture(self, points: ArrayLike) -> Array:
        """From the input's pixels to the picture's. The last axis holds x and y in turn, as for points or boxes."""
        given = np.asarray(points, FLOAT32)
        return given * np.resize(self.scale, given.shape[-1]) + np.resize(self.offset, given.shape[-1])


class RawModel(Pipeline[RawOutputs]):
    """Gives any model's outputs as they are, from pictures. The arguments are as for `Detector`."""

    _fields = ("outputs",)

    def __init__(
        self,
        model: Any,
        weights: Any = None,
        *,
        preprocessing: Preprocessing | None = None,
        batch: int | None = 1,
        **options: Any,
    ) -> None:
        source = opened(model, weights, preprocessing, options)
        shapes = [y.shape for y in source.outputs.values()]
        if batch != 1 and source.shapes_at(2) != [(2, *shape[1:]) for shape in shapes if shape[:1] == (1,)]:
            batch = 1  # The pictures' results cannot be told apart.
        super().__init__(source, Ending(source.graph), preprocessing, source.implied("stretch"), batch, **options)

    @staticmethod
    def _evidence(model: Model) -> Evidence:
        return Evidence.POSSIBLE

    def _results(self, outputs: dict[str, Array], table: Array) -> list[RawOutputs]:
        results = []
        for index, (height, width, top, rows, left, columns) in enumerate(table[:, SHOWN:].tolist()):
            own = {name: (y[index : index + 1] if self.batch > 1 else y).copy() for name, y in outputs.items()}
            x, y = width / max(columns, 1), height / max(rows, 1)
            results.append(RawOutputs(own, (x, y), (0.0 - left * x, 0.0 - top * y)))
        return results
