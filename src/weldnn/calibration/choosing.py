"""From what was measured to scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from weldnn.calibration.observing import input_of
from weldnn.calibration.statistics import Statistics
from weldnn.calibration.survey import Layer, Survey
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.scales import Grid, Scales
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array
from weldnn.passes.calibrated import LARGEST, evened_weights, rounded_weights

_TAIL = 8.0
"""How many elements a plane's extreme stands for, when it is clipped."""
_CLIPS = 0.5 ** np.linspace(0, 3, 37)
"""The shares of a tensor's whole range that are tried."""
_FP8_HEADROOM = 2.0


@dataclass(eq=False)
class Group:
    """Tensors that share a scale, as something joins them without computing; and the layers that read them."""

    sources: dict[str, Statistics] = field(default_factory=dict)
    readers: list[Layer] = field(default_factory=list)


def choose(surveys: Sequence[Survey], statistics: Mapping[str, Statistics], precision: str) -> Scales:
    keys = {value: key for found in surveys for value, key in found.keys.items()}
    reasons = {key: reason for found in reversed(surveys) for key, reason in found.reasons.items()}
    layers = {layer.key: layer for found in reversed(surveys) for layer in found.layers}
    layers = {key: layer for key, layer in layers.items() if input_of(key) in statistics}
    scales = Scales({}, {}, reasons)
    for group in _groups(list(layers.values()), keys, statistics):
        dense = [layer for layer in group.readers if not layer.is_depthwise]
        if not all(one.is_finite for one in group.sources.values()):
            reasons |= dict.fromkeys((layer.key for layer in dense), "its input is not finite in calibration")
        elif dense or any(_follows_product(x) for layer in group.readers for x in layer.sources):
            scales.tensors.update(dict.fromkeys(group.sources, _grid(group, precision)))
            for layer in dense:
                scales.layers[layer.key] = _shift(layer, None, statistics[input_of(layer.key)], precision)
    return scales


def _groups(layers: list[Layer], keys: Mapping[Value, str], statistics: Mapping[str, Statistics]) -> list[Group]:
    homes: dict[str, Group] = {}
    for layer in layers:
        group = Group({keys[x]: statistics[keys[x]] for x in layer.sources}, [layer])
        for other in dict.fromkeys(homes[key] for key in group.sources if key in homes):
            group.sources |= other.sources
            group.readers += other.readers
        homes |= dict.fromkeys(group.sources, group)
    return list(dict.fromkeys(homes.values()))


def _follows_product(x: Value) -> bool:
    """Whether a product's epilogue can store it, so that to quantise it takes no launch."""
    pending, seen = [x], set[Value]()
    while pending:
        if (node := pending.pop().node) and isinstance(node.op, PRODUCTS):
            return True
        if node and isinstance(node.op, Map | Cast):
            pending += (unseen := {value for value in node.inputs if value.shape == x.shape} - seen)
            seen |= unseen
    return False


def _grid(group: Group, precision: str) -> Grid:
    extremes = np.concatenate([one.extremes.reshape(2, -1) for one in group.sources.values()], axis=1)
    count = sum(one.count * one.channels for one in group.sources.values())
    below, above = np.maximum(extremes.max(1), 0).astype(float)
    if max(below, above) < np.finfo(FLOAT32).tiny * 1024:
        return Grid(1.0)
    if precision == "fp8":
        return Grid(float(np.float32(max(below, above) * _FP8_HEADROOM / LARGEST[precision])))
    shifted = not any(layer.pads for layer in group.readers)
    if not shifted:
        below = above = max(below, above)
    lost = [_clipped(side, reach * _CLIPS) for side, reach in zip(extremes, (below, above), strict=True)]
    steps = np.add.outer(below * _CLIPS, above * _CLIPS) / (255 if shifted else 254)
    errors = count * steps**2 / 12 + _TAIL * np.add.outer(*lost)
    low, high = np.unravel_index(errors.argmin(), errors.shape) if shifted else [errors.diagonal().argmin()] * 2
    step = float(np.float32(steps[low, high]))
    return Grid(step, round(below * _CLIPS[low] / step) - 128 if shifted else 0)


def _clipped(extremes: Array, limits: Array) -> Array:
    """For each limit, the sum of the squares by which the extremes pass it."""
    if not limits[0]:
        return np.zeros(len(limits))
    counts, edges = np.histogram(extremes, 512, (limits[-1], limits[0]))
    return np.maximum((edges[1:] + edges[:-1]) / 2 - limits[:, None], 0) ** 2 @ counts


def _shift(layer: Layer, gains: Array | None, x: Statistics, precision: str) -> Array:
    """The mean of what rounding the weights takes from each output channel."""
    b, op, constant = Tracer(), layer.node.op, layer.node.inputs[1].constant
    assert constant
    w = evened_weights(b, op, b.wrap(constant), gains)
    rounded, scale = rounded_weights(b, op, w, precision)
    error = b.known(w) - b.known(rounded).astype(FLOAT32) * b.known(scale)
    mean = x.mean if gains is None else x.mean * gains
    if not isinstance(op, Conv):
        return (mean @ error).astype(FLOAT32)
    error = error.reshape(op.groups, len(error) // op.groups, error.shape[1], -1).sum(3)
    return (error @ mean.reshape(op.groups, -1, 1)).ravel().astype(FLOAT32)
