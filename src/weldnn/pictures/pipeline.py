"""What the three tasks share: pictures to batches, and those through the preprocessing and the network."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.builder import Builder
from weldnn.graph.core import Graph
from weldnn.graph.ops.preprocessing import Prepare, Preprocessing, completed, stated
from weldnn.graph.types import Array, Shape
from weldnn.net import Net, load
from weldnn.net.signature import Chained, admit_shapes
from weldnn.pictures.model import Model
from weldnn.pictures.pixels import Picture, pixels

Result = TypeVar("Result")
Part = Sequence[Array]
"""What runs at once: arrays (pictures, height, width, 3) of one length, which may differ in size."""

_STACKED_BYTES = 1 << 19
"""Copying a picture this small costs less than a launch of its own."""


def whole_number(value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")
    return int(value)


def opened(model: Any, weights: Any, preprocessing: Preprocessing | None, options: dict[str, Any]) -> Model:
    """Reads the model, and takes out of `load`'s options those that it has then dealt with."""
    if not isinstance(preprocessing, Preprocessing | None):
        raise InputError(f"preprocessing must be a weldnn.vision.Preprocessing, not {preprocessing!r}")
    if "shapes" in options:
        raise InputError("in place of shapes, give Preprocessing(size=...) and batch")
    outputs = options.pop("outputs", None)
    return model if isinstance(model, Model) else Model(model, weights, outputs, preprocessing and preprocessing.size)


class Pipeline(ABC, Generic[Result]):
    """The preprocessing is a network of its own, so a new picture size leaves the model's plan as it is."""

    labels: tuple[str, ...]
    """A name for each class."""

    def __init__(
        self,
        model: Model,
        graph: Graph,
        given: Preprocessing | None,
        implied: Preprocessing,
        batch: int,
        **options: Any,
    ) -> None:
        size: Any = model.size
        self.preprocessing = replace(completed(given or Preprocessing(), implied), size=size)
        """With every field filled in."""
        if model.channels == 1 and any(np.size(stated(self.preprocessing)[name]) > 1 for name in ("mean", "std")):
            raise InputError("the model takes grey pictures, so mean and std must be one number each")
        # A model that is fixed at one picture takes more only if its graph keeps them apart.
        freed, shapes = admit_shapes(model.graph, {model.input.name: model.shape(whole_number(batch, "batch"))})
        self._model, self.batch = model, shapes[model.input.name][0]
        if engine := model.engine:
            options["precision"] = options.get("precision") or engine.options.precision
            options["keep_fp32"] = options.get("keep_fp32") or engine.options.keep_fp32
            options["tune"] = options.get("tune") or any(entry.tuned for entry in engine.prepared)
        self._net = load(replace(graph, specs=freed.specs), shapes=shapes, **options)
        self._last, self.device = self._net, self._net.device
        self._fronts = [self._front(from_bgr) for from_bgr in (False, True)]

    @overload
    def __call__(self, pictures: Picture) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Result]: ...

    def __call__(self, pictures: Any) -> Result | list[Result]:
        """One picture gives one result. Several, or an array (pictures, height, width, channels), give a list."""
        if _is_one(pictures):
            part = [pixels(pictures)[None]]
            return self._results(self._last.run(self._feeds(part)), [part[0].shape])[0]
        return [result for results in self._overlapped(self._split(pictures)) for result in results]

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """What a call gives for each item, in order. As in `Net.map`, copies and transfers overlap the computing."""
        if isinstance(batches, str | bytes) or not np.iterable(batches):
            raise InputError(f"map takes an iterable of pictures or of batches, not {type(batches).__name__}")
        return self._mapped(batches)

    def close(self) -> None:
        """Gives back the device's memory. Results stay valid."""
        for net in self._last, self._net, *self._fronts:
            net.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _front(self, from_bgr: bool) -> Net:
        b, model = Builder(), self._model
        op = Prepare(self.preprocessing, model.channels, model.channels_last, model.input.dtype, from_bgr)
        with b.layer("preprocessing"):
            prepared = b.apply(op, b.input("pictures", (None, None, None, 3), np.uint8))
        return load(b.build({model.input.name: prepared}), device=self.device)

    def _mapped(self, batches: Iterable[Any]) -> Iterator[Any]:
        owed: deque[tuple[int, bool]] = deque()
        held: list[Result] = []

        def parts() -> Iterator[Part]:
            for batch in batches:
                one = _is_one(batch)
                split = list(self._split([batch] if one else batch))
                owed.append((sum(len(stack) for part in split for stack in part), one))
                yield from split

        for results in itertools.chain(self._overlapped(parts()), [[]]):
            held += results
            while owed and owed[0][0] <= len(held):
                count, one = owed.popleft()
                given, held = held[:count], held[count:]
                yield given[0] if one else given

    def _overlapped(self, parts: Iterable[Part]) -> Iterator[list[Result]]:
        shapes: deque[list[Shape]] = deque()

        def feeds() -> Iterator[Any]:
            for part in parts:
                shapes.append([stack.shape for stack in part])
                yield self._feeds(part)

        return (self._results(outputs, shapes.popleft()) for outputs in self._last.map(feeds()))

    def _split(self, pictures: Any) -> Iterator[Part]:
        if isinstance(pictures, np.ndarray) and pictures.dtype == np.uint8 and pictures.size and pictures.shape[3] == 3:
            yield from ([stack] for stack in self._cut(pictures))
            return
        decoded = map(pixels, pictures)
        while group := list(itertools.islice(decoded, self.batch)):
            for run in self._runs(group):
                for part in self._cut(run):
                    if len(part) > 1 and part[0].nbytes <= _STACKED_BYTES and len({x.shape for x in part}) == 1:
                        yield [np.stack(part)]
                    else:
                        yield [picture[None] for picture in part]

    def _runs(self, pictures: list[Array]) -> list[list[Array]]:
        """The pictures, in lists whose members may run together."""
        return [pictures]

    def _cut(self, pictures: Any) -> Iterator[Any]:
        """Whole batches, then powers of two, so that the network needs few plans."""
        while left := len(pictures):
            count = self.batch if left >= self.batch else 1 << left.bit_length() - 1
            yield pictures[:count]
            pictures = pictures[count:]

    def _feeds(self, part: Part) -> Any:
        """The inputs of the last network."""
        if all(stack.strides[3] < 0 for stack in part):  # OpenCV's frames, seen backwards: slow to copy that way.
            return Chained(self._fronts[True], [stack[..., ::-1] for stack in part])
        return Chained(self._fronts[False], part)

    @abstractmethod
    def _results(self, outputs: dict[str, Array], shapes: list[Shape]) -> list[Result]:
        """A result for each picture of a part whose arrays have these shapes."""


def _is_one(pictures: Any) -> bool:
    if isinstance(pictures, np.ndarray):
        return pictures.ndim != 4
    return isinstance(pictures, str | bytes) or hasattr(pictures, "__dlpack__") or not np.iterable(pictures)
