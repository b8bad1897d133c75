"""The scale, zero point and gains that lose least of a group of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from weldnn.calibration.statistics import Statistics
from weldnn.calibration.survey import Layer
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv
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
"""The powers of the channels' ranges that are tried as gains. With 1, a rarely lit channel would clip on new inputs."""
_MOST_GAIN = 64
_SLIGHT = 0.02
"""Noise below this share of what a layer reads is not worth the time that gains or a zero point take."""
_WORTHWHILE = 0.8


@dataclass(eq=False)
class Group:
    """Tensors that share a scale, as something joins them without computing; and the layers that read them."""

    sources: dict[str, Statistics] = field(default_factory=dict)
    readers: dict[Layer, Statistics] = field(default_factory=dict)
    """Each with its input's statistics."""


def grids_of(group: Group, precision: str) -> dict[str, Grid]:
    """One for each source."""
    reach = max(float(one.extremes.max()) for one in group.sources.values())
    if reach < np.finfo(FLOAT32).tiny * 2**20:
        return dict.fromkeys(group.sources, Grid(1.0))
    if precision == "fp8":
        return dict.fromkeys(group.sources, Grid(float(np.float32(reach * _FP8_HEADROOM / LARGEST[precision]))))
    shifted = not any(layer.pads for layer in group.readers)
    best = _fitted(group, 0, shifted)
    noise = _noise(group, best)
    powers = _EVENNESS if all(layer.sees_channels for layer in group.readers) else ()
    for steps in [(power, shifted) for power in powers], [(power, True) for power in (0, *powers) if not shifted]:
        if noise > _SLIGHT and steps:
            others = [_fitted(group, *step) for step in steps]
            noises = [_noise(group, other) for other in others]
            if min(noises) < _WORTHWHILE * noise:
                best, noise = others[np.argmin(noises)], min(noises)
    return best


def _fitted(group: Group, evenness: float, shifted: bool) -> dict[str, Grid]:
    """With the range at which clipping and rounding together err least."""
    ranges = {key: np.maximum(one.extremes.max(1), 0).sum(0) for key, one in group.sources.items()}
    widest = max(one.max() for one in ranges.values())
    gains = {key: (widest / np.maximum(one, widest / _MOST_GAIN)) ** evenness for key, one in ranges.items()}
    extremes = np.hstack([(one.extremes * gains[key]).reshape(2, -1) for key, one in group.sources.items()])
    count = sum(one.count * one.channels for one in group.sources.values())
    below, above = np.maximum(extremes.max(1), 0).astype(float)
    if not shifted:
        below = above = max(below, above)
    lost = [_clipped(side, reach * _CLIPS) for side, reach in zip(extremes, (below, above), strict=True)]
    steps = np.add.outer(below * _CLIPS, above * _CLIPS) / (255 if shifted else 254)
    errors = count * steps**2 / 12 + _TAIL * np.add.outer(*lost)
    low, high = np.unravel_index(errors.argmin(), errors.shape) if shifted else [errors.diagonal().argmin()] * 2
    step = float(np.float32(steps[low, high]))
    zero = round(below * _CLIPS[low] / step) - 128 if shifted else 0
    return {key: Grid(step, zero, gains[key].astype(FLOAT32) if evenness else None) for key in group.sources}


def _clipped(extremes: Array, limits: Array) -> Array:
    """For each limit, the sum of the squares by which the extremes pass it."""
    if not limits[0]:
        return np.zeros(len(limits))
    counts, edges = np.histogram(extremes, 512, (limits[-1], limits[0]))
    return np.maximum((edges[1:] + edges[:-1]) / 2 - limits[:, None], 0) ** 2 @ counts


def gains_at(layer: Layer, grids: Mapping[str, Grid]) -> Array | None:
    """Those of the channels that a layer reads."""

    def of(value: Value) -> Array | None:
        if value in layer.sources:
            return grids[layer.sources[value]].gains
        parts = [of(part) for part in moved(value.node)]
        return None if parts[0] is None or not value.node else moved_gains(value.node.op, parts)

    return of(layer.x)


def _noise(group: Group, grids: Mapping[str, Grid]) -> float:
    """What rounding adds to the readers' results, as a share of their deviation if channels were independent."""
    step, shares = next(iter(grids.values())).scale, []
    for layer, x in group.readers.items():
        groups = layer.node.op.groups if isinstance(layer.node.op, Conv) else 1
        gains = gains_at(layer, grids)
        gains, variance = (
            np.reshape(n, (groups, 1, -1)) for n in (x.mean * 0 + 1 if gains is None else gains, x.variance)
        )
        squares, peaks = layer.weights
        noise = (squares * (step / gains) ** 2).sum() / 12
        if not layer.is_depthwise:
            taps = layer.node.inputs[1].type.size // peaks.size
            steps = (peaks / gains).max(2) / LARGEST["int8"]
            noise += (steps**2 * taps * (variance * gains**2).sum(2)).sum() / 12
        shares.append(noise / max((squares * variance).sum(), 1e-300))
    return float(np.sqrt(np.mean(shares)))
