"""Buffers, launches and the plan that holds them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from weldnn.plan.kernel import Kernel

ALIGNMENT = 256

BufferKind = Literal["input", "output", "arena", "constant", "counter"]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """Inputs, outputs, activations and counters each lie in one block of their kind. A constant has its own."""

    kind: BufferKind
    nbytes: int
    offset: int = 0
    key: str = ""
    """Identifies a constant's contents, so that plans can share it."""


@dataclass(frozen=True)
class Pointer:
    buffer: int
    offset: int
    """In bytes."""


@dataclass(frozen=True)
class Descriptor:
    """A tensor for TMA. Strides are in elements."""

    pointer: Pointer
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    steps: tuple[int, ...] = ()
    """If given, a box takes every so many elements along each axis."""
    box: tuple[int, ...] = ()
    """If the kernel leaves it to the launch. It is swizzled by its rows, and passed without the shape and strides."""


@dataclass(frozen=True)
class Scalar:
    type: Literal["i32", "i64", "fp32"]
    value: int | float


@dataclass(frozen=True)
class FaultFlag:
    """The address of an int32 that a kernel sets on finding bad input."""

    index: int


@dataclass(frozen=True)
class ScheduleFlags:
    """Stands for the launch's `Schedule`, which is thus changed without compiling. Its type is that of all offsets."""

    type: Literal["i32", "i64"]


Argument = Pointer | Descriptor | Scalar | FaultFlag | ScheduleFlags


class Schedule(enum.IntFlag):
    """How a launch meshes with its neighbours, mostly by programmatic dependent launch. No flag changes a result."""

    BACKWARDS = 1
    """Take the tiles from last to first, so as to start on what the producer has left in the L2 cache."""
    RELEASE_EARLY = 2
    """Let the next launches start up as soon as this one has its inputs."""
    RELEASE_LATE = 4
    """Let them start up once this one's main loop is done."""
    PREFETCH = 8
    """Bring the weights into the L2 cache while waiting for the inputs."""
    OVERLAP = 16
    """Start up when released, and not only when the launches before have finished."""
    KEEP_SHARED = 32
    """Make the most of the SM's memory shared, and the least L1 cache. Launches that differ in that cannot overlap."""


class Region(NamedTuple):
    """The bytes of a buffer that a launch reads or writes through one tensor."""

    buffer: int
    offset: int
    modes: tuple[tuple[int, int], ...]
    """Sizes, each with its stride in bytes."""
    written: bool


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: tuple[Argument, ...]
    reads: frozenset[int]
    writes: frozenset[int]
    after: tuple[int, ...] = ()
    """The earlier launches that it waits for."""
    schedule: int = 0
    names: tuple[str, ...] = ()
    """The model's layers that it computes."""
    label: str = ""
    flops: int = 0
    traffic: int = 0
    """The bytes that it must read and write at least."""
    shared: int = 0
    """Bytes of shared memory, if the kernel leaves that to the launch."""
    cluster: tuple[int, ...] = ()
    """The programs along the grid's first two axes that run side by side, and can reach each other's shared memory."""
    regions: tuple[Region, ...] = field(default=(), compare=False, repr=False, metadata={"saved": False})
    """What it touches of the arena and the outputs. Only the checks of a new plan need them."""


@dataclass(frozen=True)
class Port:
    """An input or output, dense and in the model's own layout and type."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    buffer: int


@dataclass(frozen=True)
class Plan:
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    faults: tuple[str, ...] = ()
    """The message of each fault flag."""

    def block_bytes(self, kind: BufferKind) -> int:
        if kind == "constant":
            return sum(buffer.nbytes for buffer in self.buffers if buffer.kind == kind)
        return aligned(max((b.offset + b.nbytes for b in self.buffers if b.kind == kind), default=0))

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))
