"""How a kernel family describes its launches.

A `Task` is one launch's work. It offers configurations, and gives the `Call` for each. Among a call's arguments,
numbers, strings, elements and None are compiled in, a `Tensor` is a pointer that is read, a `Reader` or an `Epilogue`
is generated code with what it needs, and the classes here stand for the rest. Tuples nest, named or not, but Triton
3.6 takes no string or None inside one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from weldnn.graph.elements import Element
from weldnn.graph.types import Shape
from weldnn.kernels.common.tensor import Tensor


@dataclass(frozen=True)
class Target:
    arch: int = 90
    sms: int = 132
    shared_memory: int = 227 << 10
    cache: int = 50 << 20
    """Bytes of L2 cache."""
    interpreted: bool = False
    """The interpreter pays for each program and loop step, and little for a tile's size."""

    @property
    def tensor_cores(self) -> bool:
        """Whether Triton uses them. If not, a product is unrolled float32 multiply-adds, and wants shallow tiles."""
        return self.arch >= 80


@dataclass(frozen=True)
class Size:
    """An integer that is passed at launch, so that a new shape needs no new kernel. Tuning compiles it in."""

    value: int


@dataclass(frozen=True)
class Aligned(Size):
    """A size or stride that sets the width of loads, so the kernel is told which of 1, 2, 4 and 8 divides it.

    One that takes 8-bit tensors is also told of 16.
    """


@dataclass(frozen=True)
class Real:
    """A float32 that is passed at launch."""

    value: float


@dataclass(frozen=True)
class Written:
    """A pointer to a tensor that the kernel writes."""

    tensor: Tensor


@dataclass(frozen=True)
class Scratch:
    """A pointer to memory that is this launch's alone and starts undefined."""

    element: Element
    count: int


@dataclass(frozen=True)
class Counters:
    """A pointer to int32 zeros, which the kernel must leave as zeros."""

    count: int


@dataclass(frozen=True)
class Fault:
    """A pointer to an int32. Storing 1 there makes the run raise `InputError` with this reason."""

    reason: str


@dataclass(frozen=True)
class TensorMap:
    """A tensor descriptor, through which TMA reads boxes of a tensor; outside it, zeros."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    box: Shape
    steps: Shape = ()
    """If given, a box takes every so many elements along each axis."""


@dataclass(frozen=True)
class Call:
    function: Any
    """A Triton kernel. Its first parameter is `schedule`, which is not among the arguments."""
    grid: Shape
    arguments: dict[str, Any]
    warps: int = 4
    stages: int = 1
    cached: bool = False
    shared: int = 0
    cluster: Shape = ()


Config = TypeVar("Config")


class Task(ABC, Generic[Config]):
    """Subclasses are frozen dataclasses. A configuration is a named tuple of plain data."""

    tunable: ClassVar[bool] = True
    """Whether the tuner may run it on random numbers, if its inputs are all floats."""

    def configs(self, target: Target) -> Sequence[Any]:
        """The candidates, with the one to use untuned first."""
        return [()]

    @abstractmethod
    def call(self, config: Config) -> Call: ...

    def check_limits(self) -> None:
        """Raises `Unsupported` for work that the kernel would get wrong, which the passes should not leave."""

    def untuned(self, target: Target) -> Config:
        return self.configs(target)[0]

    def usual(self, target: Target) -> Sequence[Config]:
        """What `untuned` may give at other sizes."""
        return ()

    def estimate(self, target: Target) -> float:
        """Its microseconds untuned, by which layers are fused or not; 0 if only memory bounds it."""
        return 0

    @property
    def flops(self) -> int:
        return 0


def cdiv(n: int, divisor: int) -> int:
    return -(-n // divisor)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
