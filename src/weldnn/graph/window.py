"""The geometry of a sliding window, shared by convolution and pooling."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.graph.types import Array, Shape, Unsupported, require

Pads = tuple[tuple[int, int], ...]
Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

MOST_MASKED_TAPS = 31
"""The convolution kernel keeps one bit for each tap along each axis, to say whether it falls in the padding."""

_NAMED_PADDINGS = ("valid", "same", "same_lower")


def last_axes(indices: Iterable[int | slice]) -> tuple[Any, ...]:
    """An index into an array's last axes."""
    return (..., *indices)


def _integer(value: Any, what: str) -> int:
    if not isinstance(value, (int, np.integer)):
        raise Unsupported(f"{what} must be whole numbers, not {value!r}")
    return int(value)


def _sizes(value: Any, what: str) -> Shape:
    if type(value) is int:
        return (value,)
    return tuple([n if type(n) is int else _integer(n, what) for n in (value if np.iterable(value) else [value])])


def _per_axis(values: tuple[Any, ...], rank: int, what: str) -> tuple[Any, ...]:
    require(len(values) in (1, rank), f"{what} has {len(values)} entries for {rank} spatial axes")
    return values * (rank // len(values))


@dataclass(frozen=True)
class Window:
    """Until `resolve` has seen the input, one entry may stand for all axes and the padding may be a name."""

    size: Shape = (1,)
    strides: Shape = (1,)
    dilations: Shape = (1,)
    pads: Pads = ((0, 0),)
    """Cells before and after each axis."""
    same: str = ""
    """"same" puts the odd cell of padding at the end, "same_lower" at the start."""
    ceil: bool = False
    """Round the output size up, but drop a window that would start in the end padding."""
    overhang: Shape = (0,)
    """Cells past the end padding that the last window covers. Unlike padding, an average never counts them."""

    @classmethod
    def of(
        cls, size: Sizes = 1, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, ceil: bool = False
    ) -> "Window":
        """From arguments as callers write them. Padding is a name, a number, or per axis a number or a pair."""
        sizes = _sizes(size, "kernel"), _sizes(stride, "stride"), _sizes(dilation, "dilation")
        if isinstance(padding, str):
            name = padding.lower().removesuffix("_upper")
            require(name in _NAMED_PADDINGS, f"padding {padding!r} is none of {', '.join(_NAMED_PADDINGS)}")
            return cls(*sizes, same="" if name == "valid" else name, ceil=ceil)
        entries: Any = padding if np.iterable(padding) else [padding]
        sides = [_sizes(entry, "padding") for entry in entries]
        require({1, 2}.issuperset(map(len, sides)), "an axis's padding is a number or a (before, after) pair")
        return cls(*sizes, tuple([(side[0], side[-1]) for side in sides]), ceil=ceil)

    def per_axis(self, rank: int) -> "Window":
        require(1 <= rank <= 3, f"the input must be batch, channels and 1 to 3 spatial axes, not rank {rank + 2}")
        window = replace(
            self,
            size=_per_axis(self.size, rank, "kernel"),
            strides=_per_axis(self.strides, rank, "stride"),
            dilations=_per_axis(self.dilations, rank, "dilation"),
            pads=_per_axis(self.pads, rank, "padding"),
            overhang=_per_axis(self.overhang, rank, "overhang"),
        )
        for what, sizes in ("kernel", window.size), ("stride", window.strides), ("dilation", window.dilations):
            require(min(sizes) > 0, f"{what} must be positive, not {sizes}")
        return window

    def resolve(self, spatial: Shape, size: Shape | None = None) -> "Window":
        """The same window with one explicit entry for each axis of this input and, if it is given, this size."""
        return self._resolve(spatial if self.same or self.ceil else (0,) * len(spatial), size)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  A window is plain data.
    def _resolve(self, spatial: Shape, size: Shape | None) -> "Window":
        w = (self if size is None else replace(self, size=size)).per_axis(len(spatial))
        pads, overhang = list(w.pads), list(w.overhang)
        for axis, (n, span, stride) in enumerate(zip(spatial, w.spans, w.strides, strict=True)):
            if w.same:
                total = max(0, (-(-n // stride) - 1) * stride + span - n)
                small, large = total // 2, total - total // 2
                pads[axis] = (small, large) if w.same == "same" else (large, small)
            elif w.ceil:
                room = n + sum(pads[axis]) - span
                last = -(-room // stride)
                last -= last * stride >= n + pads[axis][0]
                overhang[axis] = last * stride - room if last >= 0 else 0
        require(min(map(min, pads)) >= 0, f"padding must not be negative, not {tuple(pads)}")
        return replace(w, pads=tuple(pads), overhang=tuple(overhang), same="", ceil=False)

    @functools.cached_property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True))

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def is_maskable(self) -> bool:
        """Whether the convolution kernel can tell its padding from its input."""
        return sum(self.size) <= MOST_MASKED_TAPS or not any(map(any, self.pads))

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def output(self, spatial: Shape) -> Shape:
        padded = tuple(n + sum(p) + o for n, p, o in zip(spatial, self.pads, self.overhang, strict=True))
        if any(n < span for n, span in zip(padded, self.spans, strict=True)):
            raise Unsupported(f"the window {self.spans} is larger than the padded input {padded}")
        return tuple((n - span) // s + 1 for n, span, s in zip(padded, self.spans, self.strides, strict=True))

    def slide(self, x: Array, fill: float) -> Iterator[Array]:
        """For each tap in row-major order, what it sees of `x` at every output position."""
        rank = len(self.size)
        output = self.output(x.shape[-rank:])
        widths = [(before, after + max(o, 0)) for (before, after), o in zip(self.pads, self.overhang, strict=True)]
        if any(map(any, widths)):
            sizes = x.shape[-rank:]
            padded = np.full(
                x.shape[:-rank] + tuple(n + sum(w) for n, w in zip(sizes, widths, strict=True)), fill, x.dtype
            )
            padded[last_axes(slice(w[0], w[0] + n) for n, w in zip(sizes, widths, strict=True))] = x
            x = padded
        for tap in itertools.product(*map(range, self.size)):
            axes = zip(tap, self.dilations, self.strides, output, strict=True)
            yield x[last_axes(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def __str__(self) -> str:
        text = "x".join(map(str, self.size))
        for mark, sizes in ("/", self.strides), (" dilated ", self.dilations):
            if set(sizes) != {1}:
                text += mark + "x".join(map(str, sizes[:1] if len(set(sizes)) == 1 else sizes))
        return text
