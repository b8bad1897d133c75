"""Tensors as kernels see them: views of storage that a plan will place."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.elements import Element
from weldnn.graph.types import Array, Shape
from weldnn.kernels.common.layout import Layout
from weldnn.plan.plan import BufferKind


@dataclass(frozen=True)
class Packing:
    """A constant as it lies on the device: in this type and order of axes, with zeros up to the pitch."""

    constant: Constant
    element: Element
    order: tuple[int, ...]
    pitch: int
    key: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"{self.constant.key} {self.element.name} {self.order} {self.pitch}")

    def array(self) -> Array:
        source = np.atleast_1d(self.constant.array.transpose(self.order))
        packed = np.zeros((*source.shape[:-1], max(source.shape[-1], self.pitch)), self.element.dtype)
        packed[..., : source.shape[-1]] = self.element.rounded(source)
        return packed


@dataclass(eq=False)
class Storage:
    kind: BufferKind
    nbytes: int
    packing: Packing | None = None


@dataclass(eq=False)
class Contents:
    """What a tensor and its views share. Launches are ordered by this, since a concatenation's parts share storage."""

    parts: list[Contents] = field(default_factory=list)

    def all(self) -> set[Contents]:
        """Itself, its parts and theirs."""
        pending, seen = [self], set[Contents]()
        while pending:
            if (one := pending.pop()) not in seen:
                seen.add(one)
                pending += one.parts
        return seen


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    element: Element
    layout: Layout
    padded_to: int = 0
    """If not 0: the channels (axis 1) are innermost, and zeros follow them up to this many, to allow wide loads."""
    contents: Contents = field(default_factory=Contents, compare=False)

    @classmethod
    def allocate(
        cls, kind: BufferKind, element: Element, shape: Shape, order: tuple[int, ...] | None = None, padded_to: int = 0
    ) -> Tensor:
        padded_to = padded_to if padded_to and padded_to > shape[1] else 0
        size = math.prod(shape) // shape[1] * padded_to if padded_to else math.prod(shape)
        return cls(Storage(kind, size * element.size), element, Layout.dense(shape, order, padded_to), padded_to)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def width(self) -> int:
        """The channels that may be read."""
        return self.padded_to or self.shape[1]

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements."""
        return self.layout.distinct * self.element.size

    def view(self, layout: Layout) -> Tensor:
        same_channels = len(layout.axes) > 1 and self.padded_to and layout.axes[1] == self.layout.axes[1] != ()
        return Tensor(self.storage, self.element, layout, self.padded_to if same_channels else 0, self.contents)


def tensors_in(thing: object) -> list[Tensor]:
    """Those that a task holds, at any depth of its dataclasses and tuples."""
    found, pending = [], list[Any]([thing])
    while pending:
        if (kind := type(one := pending.pop())) is Tensor:
            found.append(one)
        elif kind is tuple:
            pending += one
        elif _is_of_kernels(kind):  # type: ignore[arg-type]
            pending += one if isinstance(one, tuple) else vars(one).values()
    return found


@functools.cache
def _is_of_kernels(kind: type) -> bool:
    return kind.__module__.startswith("weldnn.kernels")


def traffic_of(thing: object) -> int:
    """The bytes that a task must move."""
    return sum({(x.storage, x.layout): x.nbytes for x in tensors_in(thing)}.values())
