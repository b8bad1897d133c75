"""From a picture's bytes to a network's input, as graph operations."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.core import Value
from weldnn.graph.op import Composite, Primitive
from weldnn.graph.types import FLOAT32, INT32, Array, DType, TensorType, is_float

if TYPE_CHECKING:
    from weldnn.graph.trace import Tracer

FITS = "stretch", "letterbox", "corner", "crop"
_LUMA = 0.299, 0.587, 0.114


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a picture becomes a model's input. A field that is None takes what the model implies."""

    size: int | tuple[int, int] | None = None
    """The input's height and width."""
    fit: str | None = None
    """"stretch"; "letterbox" or "corner", which pad round or below and right of the picture; or "crop"."""
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    """The input is `(pixel - mean) / std`, with channels in the model's order. Pixels are from 0 to 255, or from 0 to 1
    if these figures are fractions."""
    bgr: bool | None = None
    """Whether the model takes blue first."""
    fill: int | None = None
    """The grey of the padding."""
    crop: float | None = None
    """How much of the picture "crop" keeps along the side that it cuts less, and "stretch" along both."""
    antialias: bool | None = None
    """Shrink as Pillow's filters do, and not as OpenCV's."""
    cubic: bool | None = None
    """Resize with Pillow's bicubic filter, and not a bilinear one."""

    def __post_init__(self) -> None:
        rules: dict[str, tuple[Any, str]] = {
            "size": (
                lambda n: n.dtype.kind in "iu" and n.size <= 2 and n.min() > 0,
                "one or two positive whole numbers",
            ),
            "fit": (lambda _: self.fit in FITS, f"one of {', '.join(FITS)}"),
            "mean": (lambda n: n.size in (1, 3) and np.isfinite(n).all(), "one number or three"),
            "std": (lambda n: n.size in (1, 3) and np.isfinite(n).all() and n.all(), "one number or three, none 0"),
            "fill": (lambda _: self.fill in range(256), "a whole number from 0 to 255"),
            "crop": (lambda n: 0 < n.item() <= 1, "above 0 and at most 1"),
        }
        for name, (holds, wanted) in rules.items():
            try:
                good = (value := getattr(self, name)) is None or holds(np.asarray(value))
            except (TypeError, ValueError):
                good = False
            if not good:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
            array = np.asarray(value)  # The caller may change it.
            object.__setattr__(self, name, tuple(array.ravel().tolist()) if array.ndim else array.item())


def stated(settings: Preprocessing) -> dict[str, Any]:
    return {f.name: value for f in fields(settings) if (value := getattr(settings, f.name)) is not None}


def in_fractions(given: Preprocessing) -> bool:
    """Whether the mean and the deviation are of pixels from 0 to 1, as PyTorch's users know them."""
    mean, std = (np.abs(np.ravel(() if figures is None else figures)) for figures in (given.mean, given.std))
    small = ((mean > 0) & (mean < 1)).any() and (mean <= 1).all(), (std < 1).any()
    if (small[0] and (std > 1).any()) or (small[1] and (np.append(mean, std) > 1).any()):
        raise InputError(
            f"mean {given.mean} and std {given.std} are on different scales: give both for pixels from 0 to 255, or "
            "both for pixels from 0 to 1"
        )
    return bool(small[0] or small[1])


def of_bytes(given: Preprocessing) -> Preprocessing:
    """With its mean and deviation for pixels from 0 to 255."""
    figures: Any = {
        name: value for name, value in stated(given).items() if name in ("mean", "std") and in_fractions(given)
    }
    return replace(given, **{name: np.multiply(value, 255.0).round(6) for name, value in figures.items()})


def completed(given: Preprocessing, *implied: Preprocessing) -> Preprocessing:
    """Each field from the first of these that has it, for pixels from 0 to 255."""
    plain = Preprocessing(fit="stretch", mean=0, std=255, bgr=False, fill=114, crop=1.0, antialias=False, cubic=False)
    return replace(plain, **ChainMap(*map(stated, (of_bytes(given), *implied))))


@functools.lru_cache(maxsize=4096)
def spans(settings: Any, picture: tuple[int, int], size: tuple[int, int]) -> tuple[int, ...]:
    """Where a picture starts in an input of this size and its length there, down and across."""
    if settings.fit == "stretch":
        lengths = [round(n / settings.crop) for n in size]
    else:
        ratios = [n / own for n, own in zip(settings.size, picture, strict=True)]
        ratio = max(ratios) / settings.crop if settings.fit == "crop" else min(ratios)
        lengths = [max(round(own * ratio), 1) for own in picture]
    starts = [0 if settings.fit == "corner" else int((n - length) / 2) for n, length in zip(size, lengths, strict=True)]
    if settings.fit == "crop" and settings.antialias:  # As torchvision rounds.
        shorter = lengths[ratios.index(max(ratios))], picture[ratios.index(max(ratios))]
        lengths = [max(own * shorter[0] // shorter[1], n) for own, n in zip(picture, size, strict=True)]
        halved = math.floor if settings.cubic else round  # transformers, whose crops are bicubic, rounds down.
        starts = [-halved((length - n) / 2) for n, length in zip(size, lengths, strict=True)]
    return starts[0], lengths[0], starts[1], lengths[1]


PLANES, SHIFT, SIZE, COLOURS, SHOWN, SPANS, COLUMNS = 0, 9, 10, 12, 24, 26, 30
"""Where each part of a picture's row in a table starts, and the row's length:

- For each of three planes of bytes: its address, and its steps down and across.
- How many times the second and third planes are halved in both directions.
- The first plane's height and width.
- For red, green and blue: a factor for each plane and an offset, in units of 1 / `ONE`.
- The height and width at which it is shown, and its `spans`.

A row of zeros is no picture.
"""
ONE = 1 << 16
HALF = 0.5001
"""Pillow rounds a tie up, and float32 may fall just short of one."""
WEIGHT = 1 << 11
"""A weight of 1 in OpenCV's resizing of bytes."""


@dataclass(frozen=True)
class ReadPictures(Primitive):
    """From a table to (pictures, 3, *size). It reads whatever memory the table names, so no engine can hold it."""

    size: tuple[int, int]
    antialias: bool
    fill: int
    bgr: bool
    cubic: bool = False
    rounded: bool = False
    """Whether it gives bytes, rounded as OpenCV's bilinear filter does it, or as Pillow's others do."""

    @property
    def in_fixed_point(self) -> bool:
        return self.rounded and not (self.antialias or self.cubic)

    def infer(self, table: TensorType) -> TensorType:
        return TensorType(FLOAT32, (table.shape[0], 3, *self.size))

    def reference(self, table: Array) -> Array:
        y = np.full((len(table), 3, *self.size), self.fill, FLOAT32)
        for row, result in zip(table.tolist(), y, strict=True):
            (top, rows, down), (left, columns, across) = (self._taps(row, axis) for axis in (0, 1))
            if not len(rows) or not len(columns):
                continue
            planes = []
            for index, shift in enumerate((0, row[SHIFT], row[SHIFT])):
                plane = _plane(*row[PLANES + 3 * index :][:3], *((n - 1 >> shift) + 1 for n in row[SIZE : SIZE + 2]))
                if self.in_fixed_point:
                    planes.append(self._in_fixed_point(row, plane, shift))
                elif self.rounded:
                    strip = _byte(_mixed(plane.T, columns >> shift, across)).T
                    planes.append(_byte(_mixed(strip, rows >> shift, down)))
                else:
                    strip = _mixed(plane, rows >> shift, down)
                    planes.append(np.einsum("ijk,jk->ij", np.take(strip, columns >> shift, 1), across))
            colours = np.reshape(row[COLOURS:SHOWN], (3, 4))[:: -1 if self.bgr else 1] / ONE
            mixed = np.tensordot(colours[:, :3], planes, 1) + colours[:, 3:, None]
            result[:, top : top + len(rows), left : left + len(columns)] = mixed.clip(0, 255)
        return y

    def _taps(self, row: list[int], axis: int) -> tuple[int, Array, Array]:
        """Along one axis: the first position that the picture covers, and each one's pixels and their weights."""
        own, size, (start, length) = row[SIZE + axis], self.size[axis], row[SPANS + 2 * axis :][:2]
        first, scale = max(start, 0), own / max(length, 1)
        unit = max(scale, 1) if self.antialias else 1
        reach = unit * (1 + self.cubic)
        centres = (np.arange(first, min(start + length, size))[:, None] - start + 0.5) * scale - 0.5
        at = np.floor(centres - reach) + 1 + np.arange(math.ceil(2 * reach))
        d = np.abs(at - centres) / unit
        if self.cubic:
            weights = np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (1 - d) * np.maximum(2 - d, 0) ** 2 / 2)
        else:
            weights = np.maximum(1 - d, 0)
        weights *= (at >= 0) & (at < own)
        return first, at.clip(0, own - 1).astype(np.intp), (weights / weights.sum(1, keepdims=True)).astype(FLOAT32)

    def _in_fixed_point(self, row: list[int], plane: Array, shift: int) -> Array:
        taps = []
        for own, size, start, length in zip(row[SIZE:], self.size, row[SPANS::2], row[SPANS + 1 :: 2], strict=False):
            at = np.arange(max(start, 0), min(start + length, size)) - start
            centres = ((2 * at + 1) * own - length).astype(FLOAT32) / np.float32(2 * length)
            first = np.floor(centres)
            weights = np.rint((centres - first) * WEIGHT).astype(INT32)
            taps.append(
                [
                    ((first + n).clip(0, own - 1).astype(np.intp) >> shift, w)
                    for n, w in enumerate((WEIGHT - weights, weights))
                ]
            )
        lines = ((sum(plane[y][:, x] * w for x, w in taps[1]) >> 4) * weight[:, None] >> 16 for y, weight in taps[0])
        return np.asarray(sum(lines) + 2 >> 2)

    def __str__(self) -> str:
        return "resize pictures"


def _mixed(plane: Array, rows: Array, weights: Array) -> Any:
    return sum(plane[at] * own[:, None] for at, own in zip(rows.T, weights.T, strict=True))


def _byte(x: Array) -> Any:
    return np.floor(x + HALF).clip(0, 255)


def _plane(address: int, down: int, across: int, height: int, width: int) -> Array:
    described = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": (height, width)}
    return np.asarray(SimpleNamespace(__array_interface__=described | {"strides": (down, across)}))


def luma(b: Tracer, x: Value) -> Value:
    red, green, blue = (b.slice(x, 1, index, index + 1) * share for index, share in enumerate(_LUMA))
    return red + green + blue


def input_size(fixed: Any, sides: Sequence[Value]) -> Any:
    """A size that follows the picture's comes as the lengths of two more inputs, so that each size has its plan."""
    return tuple(side.shape[0] for side in sides) or fixed


@dataclass(frozen=True)
class Prepare(Composite):
    """A table of pictures to a network's input."""

    settings: Any
    channels: int
    channels_last: bool
    dtype: DType
    rounded: bool = False

    def expand(self, b: Tracer, table: Value, *sides: Value) -> Value:
        s, size = self.settings, input_size(self.settings.size, sides)
        x = b.apply(ReadPictures(size, s.antialias, s.fill, s.bgr and self.channels == 3, s.cubic, self.rounded), table)
        if self.channels == 1:
            x = luma(b, x)
        x = (x - np.reshape(s.mean, (-1, 1, 1)).astype(FLOAT32)) * (1 / np.reshape(s.std, (-1, 1, 1)))
        if not is_float(self.dtype):
            limits = np.iinfo(self.dtype)
            x = b.activation(b.map("round", x), "clip", floor=float(limits.min), ceiling=float(limits.max))
        x = b.cast(x, self.dtype)
        return b.transpose(x, (0, 2, 3, 1)) if self.channels_last else x
