"""Where a tensor's elements lie in memory.

An axis may have several modes, each a size with a stride, outermost first. That makes nearly every reshape of a
channels-last tensor a view, and so too a channel shuffle and nearest-neighbour upsampling.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from weldnn.graph.types import Shape


class Mode(NamedTuple):
    size: int
    stride: int


Modes = tuple[Mode, ...]


def coalesce(modes: Iterable[Mode]) -> Modes:
    """The same positions in as few modes as possible."""
    merged: list[Mode] = []
    for mode in modes:
        if mode.size == 1:
            continue
        if merged and merged[-1].stride == mode.size * mode.stride:
            mode = Mode(merged.pop().size * mode.size, mode.stride)
        merged.append(mode)
    return tuple(merged)


@functools.cache
def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


_cached = functools.lru_cache(maxsize=2048)
"""Tensors share few layouts, and those of weights are the same in every plan."""


class Layout(NamedTuple):
    """Strides and the offset are in elements. A method that cannot give a view gives None."""

    axes: tuple[Modes, ...]
    offset: int = 0

    @staticmethod
    @_cached
    def dense(shape: Shape, order: tuple[int, ...] | None = None, pitch: int = 0) -> Layout:
        """`order` lists the axes from the outermost. The innermost takes up `pitch` elements, if that is more."""
        strides, stride = {}, 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride, pitch = stride * max(shape[axis], pitch), 0
        return Layout(tuple(coalesce([Mode(n, strides[axis])]) for axis, n in enumerate(shape)))

    @property
    @_cached
    def shape(self) -> Shape:
        return tuple(math.prod(mode.size for mode in modes) for modes in self.axes)

    @property
    @_cached
    def simple(self) -> bool:
        return all(len(modes) <= 1 for modes in self.axes)

    @property
    @_cached
    def strides(self) -> Shape:
        """Each axis's innermost stride; 0 for size 1."""
        return tuple(modes[-1].stride if modes else 0 for modes in self.axes)

    @property
    @_cached
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost. One that has no stride comes first."""
        steps = [min((abs(mode.stride) for mode in modes if mode.stride), default=math.inf) for modes in self.axes]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    @property
    @_cached
    def distinct(self) -> int:
        """How many elements it reaches."""
        return math.prod(mode.size for modes in self.axes for mode in modes if mode.stride)

    def modes(self, axes: Iterable[int]) -> Modes:
        """The modes of one index that counts through these axes."""
        return coalesce(mode for axis in axes for mode in self.axes[axis])

    @_cached
    def alignment(self, inner: int) -> int:
        """The largest of 1, 2, 4, 8 and 16 elements that every run along this axis starts at a multiple of."""
        if self.axes[inner] not in ((), (Mode(self.shape[inner], 1),)):
            return 1
        strides = (mode.stride for axis, modes in enumerate(self.axes) if axis != inner for mode in modes)
        return math.gcd(16, self.offset, *strides)

    def transpose(self, order: Iterable[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return Layout(tuple(modes or coalesce([Mode(n, 0)]) for modes, n in zip(axes, shape, strict=True)), self.offset)

    def repeat(self, factors: Shape) -> Layout:
        axes = zip(self.axes, factors, strict=True)
        return Layout(tuple(coalesce([*modes, Mode(factor, 0)]) for modes, factor in axes), self.offset)

    def reshape(self, shape: Shape) -> Layout | None:
        left, axes = list(self.modes(range(len(self.axes)))), []
        for n in reversed(shape):
            taken = []
            while n > 1:
                size, stride = left.pop()
                if n % size and size % n:
                    return None
                taken.append(Mode(min(size, n), stride))
                if size > n:
                    left.append(Mode(size // n, stride * n))
                n //= min(size, n)
            axes.append(tuple(taken[::-1]))
        return Layout(tuple(axes[::-1]), self.offset)

    def slice(self, axis: int, picks: range) -> Layout | None:
        modes, offset, rest = self.axes[axis], self.offset, picks.start
        for size, stride in reversed(modes):
            rest, at = divmod(rest, size)
            offset += at * stride
        block = math.prod(mode.size for mode in modes[1:])
        if len(picks) == 1:
            kept: Modes = ()
        elif len(modes) == 1:
            kept = (Mode(len(picks), modes[0].stride * picks.step),)
        elif picks.step == 1 and picks.start % block == len(picks) % block == 0:
            kept = coalesce([Mode(len(picks) // block, modes[0].stride), *modes[1:]])
        else:
            return None
        return Layout((*self.axes[:axis], kept, *self.axes[axis + 1 :]), offset)
