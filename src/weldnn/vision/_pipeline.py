"""What the three tasks share: pictures to batches, and those through the preprocessing and the network."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.builder import Builder
from weldnn.graph.core import Graph
from weldnn.graph.types import Array
from weldnn.net import Net, load
from weldnn.signature import Through
from weldnn.vision._model import Model
from weldnn.vision._pictures import Picture, pixels
from weldnn.vision._preprocessing import Prepare, Preprocessing, completed

Result = TypeVar("Result")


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
        if model.channels == 1 and np.size(self.preprocessing.mean) + np.size(self.preprocessing.std) > 2:
            raise InputError("the model takes grey pictures, so mean and std must be one number each")
        self._model, self._batch = model, whole_number(batch, "batch")
        if (graph.specs[model.input.name].shape or ())[:1] == (1,):
            self._batch = 1
        self._net = load(graph, shapes=model.shape(self._batch), **options)
        self.device = self._net.device
        self._fronts = [self._front(from_bgr) for from_bgr in (False, True)]

    @overload
    def __call__(self, pictures: Picture) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Result]: ...

    def __call__(self, pictures: Any) -> Result | list[Result]:
        """One picture gives one result. Several, or an array (pictures, height, width, channels), give a list."""
        if isinstance(pictures, np.ndarray):
            if pictures.ndim != 4:
                return self._run([pixels(pictures)[None]])[0]
            if pictures.dtype == np.uint8 and pictures.shape[3] == 3 and pictures.size:
                return [result for part in self._parts(pictures) for result in self._run([part])]
        elif isinstance(pictures, str | bytes) or not np.iterable(pictures):
            return self._run([pixels(pictures)[None]])[0]
        results: list[Result] = []
        decoded = (pixels(picture)[None] for picture in pictures)
        while group := list(itertools.islice(decoded, self._batch)):
            results += [result for part in self._parts(group) for result in self._run(part)]
        return results

    def close(self) -> None:
        """Gives back the device's memory. Results stay valid."""
        for net in self._net, *self._fronts:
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

    def _parts(self, pictures: Any) -> Iterator[Any]:
        """Whole batches, then powers of two, so that the network needs few plans."""
        while left := len(pictures):
            count = self._batch if left >= self._batch else 1 << left.bit_length() - 1
            yield pictures[:count]
            pictures = pictures[count:]

    def _prepared(self, stacks: Sequence[Array]) -> Through:
        """The network's input, from arrays (pictures, height, width, 3) that may differ in size."""
        if all(stack.strides[3] < 0 for stack in stacks):  # OpenCV's frames, seen backwards: slow to copy that way.
            return Through(self._fronts[True], [stack[..., ::-1] for stack in stacks])
        return Through(self._fronts[False], stacks)

    @abstractmethod
    def _run(self, stacks: Sequence[Array]) -> list[Result]:
        """A result for each picture of one batch."""
