"""What identifies a compiled kernel, and what compiling it gives."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Variable:
    """A parameter that is passed at launch."""

    type: str
    """As Triton spells it: "i32", "*fp16", "tensordesc<fp16[64, 64]>"; or "tensormap<fp16>", for any box."""
    multiple: int = 1
    """What the value, or the address, is promised to be a multiple of."""


@dataclass(frozen=True)
class Fixed:
    """A parameter that is compiled in."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class Generated:
    """A parameter that is a function of the kernel's generated source."""

    name: str


@dataclass(frozen=True)
class Group:
    """A tuple of parameters, named or not."""

    items: tuple[Parameter, ...]
    fields: tuple[str, ...] = ()


Parameter = Variable | Fixed | Generated | Group


@dataclass(frozen=True)
class Kernel:
    function: str
    """`module:name` within `weldnn.kernels`."""
    parameters: Group
    source: str
    """The generated functions that read its inputs and apply its epilogue."""
    warps: int
    stages: int
    cached: bool = False
    """Whether its copies into shared memory pass through the L1 cache, which pays where windows overlap."""

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        """Without the hash, which differs between processes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @functools.cached_property
    def _hash(self) -> int:
        """Plans look their kernels up many times, and the parameters are a deep tree."""
        return hash(tuple(self.__getstate__().values()))

    @property
    def name(self) -> str:
        return self.function.partition(":")[2]


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    threads: int
    shared: int
    """Bytes of dynamic shared memory."""
    descriptors: tuple[tuple[int, ...], ...] = ()
    """What the kernel expects of each tensor descriptor: the swizzle mode, then the box that it copies at a time."""
