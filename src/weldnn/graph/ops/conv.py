"""Convolution, transposed convolution and the matrix product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.types import INT32, Array, Shape, TensorType, Unsupported, broadcast, require
from weldnn.graph.window import Window, last_axes

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

_PATCH_ELEMENTS = 1 << 22
"""How much of the unfolded input the NumPy meaning holds at a time."""


def _check_operands(x: TensorType, w: TensorType, groups: int) -> None:
    require(
        x.dtype == w.dtype and (x.dtype.kind == "f" or x.dtype == INT32),
        "the input and the weights must have one float type",
    )
    if x.rank != w.rank:
        raise Unsupported(f"the input has rank {x.rank} and the weights have rank {w.rank}")
    if not (groups > 0 and w.shape and w.shape[0] % groups == 0):
        raise Unsupported(f"{groups} groups do not divide the weights {w.shape}")


@dataclass(frozen=True)
class Conv(Primitive):
    """Input (N, C, ...) and weights (K, C / groups, ...). A bias is a separate addition, fused later."""

    window: Window
    groups: int = 1
    phases: Shape = ()
    """With these, each window position yields a block of pixels, from filters (groups, *phases, K / groups)."""

    @property
    def is_pointwise(self) -> bool:
        """Whether it only mixes all the channels of each pixel."""
        w = self.window
        return w.taps == max(w.strides) == self.groups == 1 and not self.phases and not any(map(any, w.pads))

    def bind(self, types: Sequence[TensorType]) -> Conv:
        x, w = types
        _check_operands(x, w, self.groups)
        return Conv(self.window.resolve(x.shape[2:], w.shape[2:]), self.groups, self.phases)

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        if x.shape[1] != (expected := w.shape[1] * self.groups):
            raise Unsupported(f"the input has {x.shape[1]} channels and the weights expect {expected}")
        spatial = self.window.output(x.shape[2:])
        if self.phases:
            spatial = tuple(n * p for n, p in zip(spatial, self.phases, strict=True))
        return x.with_shape((x.shape[0], w.shape[0] // math.prod(self.phases), *spatial))

    def reference(self, x: Array, w: Array) -> Array:
        output = self.window.output(x.shape[2:])
        y = np.zeros((len(x), len(w), *output), x.dtype)
        for picture, result in zip(x, y, strict=True) if x.size and w.size else ():
            taps = list(self.window.slide(picture, 0))
            (self._depthwise if w.shape[:2] == (self.groups, 1) else self._dense)(taps, w, result)
        if not self.phases:
            return y
        rank, channels = len(output), len(w) // math.prod(self.phases)
        order = [0, 1, rank + 2, *itertools.chain(*((rank + 3 + axis, 2 + axis) for axis in range(rank)))]
        y = y.reshape(len(x), self.groups, *self.phases, channels // self.groups, *output).transpose(order)
        return y.reshape(len(x), channels, *np.multiply(output, self.phases))

    def _depthwise(self, taps: list[Array], w: Array, result: Array) -> None:
        weights = w.reshape(len(w), -1).T.reshape(-1, len(w), *[1] * (result.ndim - 1))
        for tap, weight in zip(taps, weights, strict=True):
            result += tap * weight

    def _dense(self, taps: list[Array], w: Array, result: Array) -> None:
        filters = w.reshape(self.groups, len(w) // self.groups, -1)
        rows = max(1, _PATCH_ELEMENTS // max(1, len(taps) * taps[0][:, 0].size))
        for top in range(0, result.shape[1], rows):
            band = [tap[:, top : top + rows] for tap in taps]
            patches = band[0] if len(band) == 1 else np.stack(band, 1)
            target = result[:, top : top + rows]
            target[...] = (filters @ patches.reshape(self.groups, filters.shape[2], -1)).reshape(target.shape)

    def __str__(self) -> str:
        groups = f" groups {self.groups}" if self.groups > 1 else ""
        return f"conv {self.window}{groups}" + (f" phases {'x'.join(map(str, self.phases))}" if self.phases else "")


@dataclass(frozen=True)
class ConvTranspose(Primitive):
    """Input (N, C, ...) and weights (C, K / groups, ...). The pads crop the result; a negative one adds zeros."""

    window: Window
    groups: int = 1

    def bind(self, types: Sequence[TensorType]) -> ConvTranspose:
        x, w = types
        _check_operands(x, w, self.groups)
        require(not self.window.same, "a transposed convolution takes explicit padding")
        return replace(self, window=replace(self.window, size=w.shape[2:]).per_axis(x.rank - 2))

    def _uncropped(self, spatial: Shape) -> list[int]:
        return [(n - 1) * s + span for n, s, span in zip(spatial, self.window.strides, self.window.spans, strict=True)]

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        require(x.shape[1] == w.shape[0], f"the input has {x.shape[1]} channels and the weights expect {w.shape[0]}")
        spatial = [n - sum(pads) for n, pads in zip(self._uncropped(x.shape[2:]), self.window.pads, strict=True)]
        require(min(spatial) > 0, f"the padding leaves an output of size {tuple(spatial)}")
        return x.with_shape((x.shape[0], w.shape[1] * self.groups, *spatial))

    def reference(self, x: Array, w: Array) -> Array:
        batch, channels, spatial = len(x), w.shape[1] * self.groups, x.shape[2:]
        y = np.zeros((batch, channels, *self._uncropped(spatial)), x.dtype)
        pixels = x.reshape(batch, self.groups, len(w) // self.groups, math.prod(spatial))
        for tap in itertools.product(*map(range, self.window.size)):
            filters = w[last_axes(tap)].reshape(self.groups, len(w) // self.groups, w.shape[1]).swapaxes(1, 2)
            axes = zip(tap, self.window.dilations, self.window.strides, spatial, strict=True)
            cells = tuple(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)
            y[last_axes(cells)] += (filters @ pixels).reshape(batch, channels, *spatial)
        y = np.pad(y, [(0, 0), (0, 0), *((max(-a, 0), max(-b, 0)) for a, b in self.window.pads)])
        return y[last_axes(slice(max(a, 0), -b if b > 0 else None) for a, b in self.window.pads)]


@dataclass(frozen=True)
class MatMul(Primitive):
    """(..., M, K) times (..., K, N); the leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype, "the operands' types do not match")
        require(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], f"cannot multiply {a.shape} by {b.shape}")
        return a.with_shape((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return a @ b

    def __str__(self) -> str:
        return "matmul"


@dataclass(frozen=True)
class Linear(Composite):
    """A dense layer on the last axis, with weights (outputs, inputs)."""

    def expand(self, b: Tracer, x: Value, w: Value, bias: Value | None) -> Value:
        return b.affine(b.matmul(x, b.transpose(w, (1, 0))), None, bias, axis=-1)
