"""From a picture's bytes to a network's input, as graph operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weldnn.errors import InputError
from weldnn.graph.core import Value
from weldnn.graph.op import Composite
from weldnn.graph.ops.resample import Resize, Take
from weldnn.graph.types import FLOAT32, INT32, Array, DType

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
    """The input is `(pixel - mean) / std`, with pixels from 0 to 255 and channels in the model's order."""
    bgr: bool | None = None
    """Whether the model takes blue first."""
    fill: int | None = None
    """The grey of the padding."""
    crop: float | None = None
    """How much of the picture "crop" keeps, along the side that it cuts less."""
    antialias: bool | None = None
    """Shrink as Pillow's bilinear filter does, and not as OpenCV's."""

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
            array = np.asarray(value)  # It is read again for each size of picture, and the caller may change it.
            object.__setattr__(self, name, tuple(array.ravel().tolist()) if array.ndim else array.item())


def stated(settings: Preprocessing) -> dict[str, Any]:
    return {f.name: value for f in fields(settings) if (value := getattr(settings, f.name)) is not None}


def completed(given: Preprocessing, implied: Preprocessing) -> Preprocessing:
    plain = Preprocessing(fit="stretch", mean=0, std=255, bgr=False, fill=114, crop=1.0, antialias=False)
    return replace(plain, **stated(implied) | stated(given))


class Span(NamedTuple):
    """Where a picture lies along one axis of the input."""

    start: int
    length: int


def spans(settings: Any, picture: Sequence[int]) -> list[Span]:
    """Down and across, for a picture of this height and width."""
    if settings.fit == "stretch":
        return [Span(0, n) for n in settings.size]
    ratios = [n / own for n, own in zip(settings.size, picture, strict=True)]
    ratio = max(ratios) / settings.crop if settings.fit == "crop" else min(ratios)
    lengths = [max(1, round(own * ratio)) for own in picture]
    margins = [0 if settings.fit == "corner" else n - length for n, length in zip(settings.size, lengths, strict=True)]
    return [Span(int(margin / 2), length) for margin, length in zip(margins, lengths, strict=True)]


@dataclass(frozen=True)
class Prepare(Composite):
    """uint8 pictures (batch, height, width, 3) to a network's input. Only constant tables depend on their size."""

    settings: Any
    channels: int
    channels_last: bool
    dtype: DType
    from_bgr: bool

    def expand(self, b: Tracer, pictures: Value) -> Value:
        s, own = self.settings, pictures.shape[1:3]
        swap = self.from_bgr != (s.bgr and self.channels == 3)
        placed = spans(s, own)
        if own == s.size and all(span == (0, n) for span, n in zip(placed, own, strict=True)):
            x = b.transpose(pictures, (0, 3, 1, 2))
            x = b.cast(b.apply(Take((1,)), x, b.constant([2, 1, 0], INT32)) if swap else x, FLOAT32)
        else:
            offsets = [np.arange(n) - span.start for n, span in zip(s.size, placed, strict=True)]
            sources = [(at + 0.5) * n / span.length - 0.5 for at, n, span in zip(offsets, own, placed, strict=True)]
            inside = [(at >= 0) & (at < span.length) for at, span in zip(offsets, placed, strict=True)]
            if s.antialias:
                x = self._filtered(b, pictures, sources, placed, swap)
            else:
                x = self._bilinear(b, pictures, sources, swap)
            if s.fit in ("letterbox", "corner"):
                x = b.map("where", inside[0][:, None], b.map("where", inside[1], x, s.fill), s.fill)
        if self.channels == 1:
            red, green, blue = (b.slice(x, 1, index, index + 1) * share for index, share in enumerate(_LUMA))
            x = red + green + blue
        x = (x - np.reshape(s.mean, (-1, 1, 1)).astype(FLOAT32)) * (1 / np.reshape(s.std, (-1, 1, 1)))
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            x = b.activation(b.map("round", x), "clip", floor=float(limits.min), ceiling=float(limits.max))
        x = b.cast(x, self.dtype)
        return b.transpose(x, (0, 2, 3, 1)) if self.channels_last else x

    def _bilinear(self, b: Tracer, pictures: Value, sources: list[Array], swap: bool) -> Value:
        """Picks the four neighbours as bytes, so that the work does not grow with the picture."""
        batch, height, width, _ = pictures.shape
        floors = [np.floor(at) for at in sources]
        rows, columns = (np.stack([at, at + 1]).clip(0, n - 1) for at, n in zip(floors, (height, width), strict=True))
        columns = columns[:, None] * 3 + np.arange(3)[:: -1 if swap else 1, None]
        tables = (b.constant(table.ravel(), INT32) for table in (rows, columns))
        picked = b.apply(Take((1, 2)), b.reshape(pictures, (batch, height, width * 3)), *tables)
        picked = b.transpose(b.reshape(picked, (batch, *rows.shape, *columns.shape)), (1, 3, 0, 4, 2, 5))
        down, across = (at - floor for at, floor in zip(sources, floors, strict=True))

        def neighbour(i: int, j: int) -> Value:
            return b.cast(b.reshape(b.slice(b.slice(picked, 0, i, i + 1), 1, j, j + 1), picked.shape[2:]), FLOAT32)

        upper, lower = (neighbour(i, 0) * (1 - across) + neighbour(i, 1) * across for i in (0, 1))
        return upper + (lower - upper) * down[:, None]

    def _filtered(self, b: Tracer, pictures: Value, sources: list[Array], placed: list[Span], swap: bool) -> Value:
        x = b.cast(b.transpose(pictures, (0, 3, 1, 2)), FLOAT32)
        resize = Resize(mode="linear", antialias=True, exclude_outside=True)
        for axis, at, span in zip((2, 3), sources, placed, strict=True):
            x = resize.sample(b, x, {axis: (at, span.length / x.shape[axis])})
        return b.apply(Take((1,)), x, b.constant([2, 1, 0], INT32)) if swap else x
