"""The scale, zero point and gains that lose least of a group of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from weldnn.calibration.statistics import MOST_PLANES, Statistics
from weldnn.calibration.survey import Layer
from weldnn.graph.core import Value
from weldnn.graph.scales import Grid
from weldnn.graph.types import FLOAT32, Array
from weldnn.passes.calibrated import LARGEST, moved, moved_gains

_TAIL = 200.0
"""How many elements a plane's extreme stands for, when it is clipped."""
_CLIPS = 0.5 ** np.linspace(0, 3, 37)
"""The shares of a tensor's whole range that are tried."""
_FP8_HEADROOM = 2.0
"""Its steps grow with the values, so room for larger ones than were seen costs almost nothing."""
_EVENNESS = 0.5, 0.75, 1
"""The powers of the channels' ranges that are tried as gains."""
_MOST_GAIN = 64
_SLIGHT = 0.02
"""Noise below this share of what a layer reads is not worth the time that gains take. A zero point takes more."""
_WORTHWHILE = 0.8


@dataclass(eq=False)
class Group:
    """Tensors that share a scale, as something joins them without computing; and the layers that read them."""

    sources: dict[str, Statistics] = field(default_factory=dict)
    readers: dict[Layer, Statistics] = field(default_factory=dict)
    """Each with its input's statistics."""

    @property
    def reach(self) -> float:
        """The largest magnitude; or 0, if it is too small to scale."""
        reach = max(float(one.extremes.max()) for one in self.sources.values())
        return reach * (reach > np.finfo(FLOAT32).tiny * 2**20)

    @property
    def may_have_gains(self) -> bool:
        return all(layer.sees_channels for layer in self.readers)


def plain_grids(group: Group, precision: str) -> dict[str, Grid]:
    """One for each source, of the kind that takes no time: without gains, and a zero point only if no reader pads."""
    if not (reach := group.reach):
        return dict.fromkeys(group.sources, Grid(1.0))
    if precision == "fp8":
        return dict.fromkeys(group.sources, Grid(float(np.float32(reach * _FP8_HEADROOM / LARGEST[precision]))))
    return _fitted(group, 0, not any(layer.pads for layer in group.readers))


def refined_grids(group: Group, plain: dict[str, Grid]) -> dict[str, Grid]:
    """For int8: with gains, and then with a zero point, if each cuts the noise by enough to be worth its time."""
    best, noise = plain, _noise(group, plain)
    if noise <= _SLIGHT or not group.reach:
        return plain
    shifted = not any(layer.pads for layer in group.readers)
    powers = _EVENNESS if group.may_have_gains else ()
    with_gains, with_zero = [(power, shifted) for power in powers], [(power, True) for power in (0, *powers)]
    for steps, slight in (with_gains, _SLIGHT), ([] if shifted else with_zero, 2 * _SLIGHT):
        if noise > slight and (others := [_fitted(group, *step) for step in steps]):
            noises = [_noise(group, other) for other in others]
            if min(noises) < _WORTHWHILE * noise:
                best, noise = others[np.argmin(noises)], min(noises)
    return best


def _evened(x: Statistics, widest: float, evenness: float) -> tuple[Array, Array]:
    """A tensor's gains, and its planes' extremes with gains on them.

    Each plane is given the gain that the other planes imply, so the extremes show how far new inputs will reach.
    """
    if not evenness:
        return np.ones(x.channels), x.extremes
    first, second = x.extremes[:, 0], x.extremes[:, min(1, x.extremes.shape[1] - 1)]
    widths = np.stack([first.sum(0), *(second + first[::-1])])
    gains, *without_first = (widest / np.maximum(widths, widest / _MOST_GAIN)) ** evenness
    extremes = x.extremes * gains
    extremes[:, 0] = first * without_first
    return gains, extremes


def _fitted(group: Group, evenness: float, shifted: bool) -> dict[str, Grid]:
    """With the range at which clipping and rounding together err least."""
    widest = max(float(one.extremes[:, 0].sum(0).max()) for one in group.sources.values())
    gains, evened = zip(*(_evened(one, widest, evenness) for one in group.sources.values()), strict=True)
    extremes = np.hstack([planes.reshape(2, -1) for planes in evened])
    # What clipping would cost is not known below the last extreme that was kept.
    floors = np.max([planes[:, -1].max(1) * (planes.shape[1] == MOST_PLANES) for planes in evened], axis=0)
    limits = np.maximum(np.outer(extremes.max(1), _CLIPS), floors[:, None])
    below, above = limits if shifted else [limits.max(0)] * 2
    steps = np.add.outer(below, above) / (255 if shifted else 254)
    count = sum(one.count * one.channels for one in group.sources.values())
    errors = count * steps**2 / 12 + _TAIL * np.add.outer(_clipped(extremes[0], below), _clipped(extremes[1], above))
    low, high = np.unravel_index(errors.argmin(), errors.shape) if shifted else [errors.diagonal().argmin()] * 2
    step = float(np.float32(steps[low, high]))
    zero = round(below[low] / step) - 128 if shifted else 0
    kept = [one.astype(FLOAT32) if evenness else None for one in gains]
    return {key: Grid(step, zero, one) for key, one in zip(group.sources, kept, strict=True)}


def _clipped(extremes: Array, limits: Array) -> Array:
    """For each limit, the sum of the squares by which the extremes pass it."""
    counts, edges = np.histogram(extremes, 512, (0, limits[0] or 1))
    return np.maximum((edges[1:] + edges[:-1]) / 2 - limits[:, None], 0) ** 2 @ counts


def gains_at(layer: Layer, grids: Mapping[str, Grid]) -> Array | None:
    """Those of the channels that a layer reads."""

    def of(value: Value) -> Array | None:
        if value in layer.sources:
            return grids[layer.sources[value]].gains
        parts = [gains for part in moved(value.node) if (gains := of(part)) is not None]
        return moved_gains(value.node.op, parts) if parts and value.node else None

    return of(layer.x)


def _noise(group: Group, grids: Mapping[str, Grid]) -> float:
    """What rounding adds to the readers' results, as a share of their deviation if channels were independent."""
    step, shares = next(iter(grids.values())).scale, []
    for layer, x in group.readers.items():
        (squares, peaks), found = layer.weights, gains_at(layer, grids)
        variance = x.variance.reshape(len(squares), 1, -1)
        gains = np.ones_like(variance) if found is None else found.reshape(variance.shape)
        noise = (squares * (step / gains) ** 2).sum() / 12
        if not layer.is_depthwise:
            taps = layer.node.inputs[1].type.size // peaks.size
            steps = (peaks / gains).max(2) / LARGEST["int8"]
            noise += (steps**2 * taps * (variance * gains**2).sum(2)).sum() / 12
        shares.append(noise / max((squares * variance).sum(), 1e-300))
    return float(np.sqrt(np.mean(shares)))
