"""From what was measured to scales."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from weldnn.calibration.grids import Group, gains_at, plain_grids, refined_grids
from weldnn.calibration.observing import input_of
from weldnn.calibration.statistics import Statistics
from weldnn.calibration.survey import Layer, Survey
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import ConvTranspose
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.scales import Grid, Scales
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array
from weldnn.passes.calibrated import evened_weights, rounded_weights

_SLIGHT, _SLIGHT_TOTAL = 0.03, 0.06
"""Errors of one group, and of all, that cost classifiers and detectors no accuracy that could be measured."""
_OUTSTANDING = 1 / 3
"""A group with this share of the whole error causes a ninth of its variance."""
_MOST_SHARE = 4
"""At most one group in so many stays in floats. Beyond that, fp16 is the better choice."""
_FINE = 0.02
"""With less error than this in all, nothing is refined."""
_WORTHWHILE = 0.85


class Choice:
    """The groups of tensors that could be stored in 8 bits, with their grids."""

    def __init__(self, surveys: Sequence[Survey], statistics: Mapping[str, Statistics], precision: str) -> None:
        self._precision, self._groups = precision, list[Group]()
        self._reasons = {key: reason for found in surveys for key, reason in found.reasons.items()}
        layers = {layer.key: layer for found in surveys for layer in found.layers if input_of(layer.key) in statistics}
        for group in _groups(list(layers.values()), statistics):
            if not all(one.is_finite for one in group.sources.values()):
                self._reasons |= _explained(group, "its input is not finite in calibration")
            elif any(not layer.is_depthwise or any(map(_follows_product, layer.sources)) for layer in group.readers):
                self._groups.append(group)
        self.channels = {
            key: x.channels if g.may_have_gains else 1 for g in self._groups for key, x in g.sources.items()
        }
        """The tensors, each with the number of gains that it may have."""

    def scales(self, error: Callable[[Mapping[str, Grid]], float]) -> Scales:
        """`error` measures what rounding some tensors costs."""
        every = tuple(range(len(self._groups)))

        def measure(grids: list[dict[str, Grid]]) -> Callable[[tuple[int, ...]], float]:
            return functools.cache(lambda chosen: error({k: grid for i in chosen for k, grid in grids[i].items()}))

        measured = measure(grids := [plain_grids(group, self._precision) for group in self._groups])
        if self._precision == "int8" and measured(every) > _FINE:
            finer = measure(refined := [*map(refined_grids, self._groups, grids)])
            if refined != grids and finer(every) < _WORTHWHILE * measured(every):
                measured, grids = finer, refined
        return self._assembled(grids, _sensitive(measured, len(grids)))

    def _assembled(self, chosen: list[dict[str, Grid]], sensitive: Mapping[int, float]) -> Scales:
        scales = Scales({}, {}, dict(self._reasons))
        in_floats = {layer.key for index in sensitive for layer in self._groups[index].readers}
        for index, (group, grids) in enumerate(zip(self._groups, chosen, strict=True)):
            if index in sensitive:
                reason = f"rounding its input would move the results by {sensitive[index]:.0%}"
                scales.reasons.update(_explained(group, reason))
                continue
            if all(layer.partner in in_floats for layer in group.readers):
                scales.reasons.update(_explained(group, "it shares a launch with a layer that stays in fp16"))
                continue
            scales.tensors.update(grids)
            for layer, x in group.readers.items():
                if not layer.is_depthwise:
                    scales.layers[layer.key] = _shift(layer, gains_at(layer, grids), x, self._precision)
        return scales


def _sensitive(measured: Callable[[tuple[int, ...]], float], count: int) -> dict[int, float]:
    """The groups to leave in floats, each with its own error. They go until the noise is slight or evenly spread."""
    found = dict[int, float]()

    def above(groups: range, most: float) -> dict[int, float]:
        """Errors add up, so one trial can clear many groups."""
        left = tuple(index for index in groups if index not in found)
        if not left or measured(left) <= most:
            return {}
        if len(left) == 1:
            return {left[0]: measured(left)}
        return above(groups[: len(groups) // 2], most) | above(groups[len(groups) // 2 :], most)

    while (room := max(count // _MOST_SHARE, 2) - len(found)) and len(found) < count:
        total = measured(tuple(index for index in range(count) if index not in found))
        if total <= _SLIGHT_TOTAL or not (worst := above(range(count), max(_SLIGHT, total * _OUTSTANDING))):
            break
        found |= sorted(worst.items(), key=lambda item: -item[1])[:room]
    return found


def _explained(group: Group, reason: str) -> dict[str, str]:
    return {layer.key: reason for layer in group.readers}


def _groups(layers: list[Layer], statistics: Mapping[str, Statistics]) -> list[Group]:
    homes: dict[str, Group] = {}
    for layer in layers:
        sources = {key: statistics[key] for key in layer.sources.values()}
        group = Group(sources, {layer: statistics[input_of(layer.key)]})
        for other in dict.fromkeys(homes[key] for key in group.sources if key in homes):
            group.sources |= other.sources
            group.readers |= other.readers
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


def _shift(layer: Layer, gains: Array | None, x: Statistics, precision: str) -> Array:
    """The mean of what rounding the weights takes from each output channel."""
    b, op, constant = Tracer(), layer.node.op, layer.node.inputs[1].constant
    assert constant
    w = evened_weights(b, op, b.wrap(constant), gains)
    rounded, scale = rounded_weights(b, op, w, precision)
    error = b.known(w) - b.known(rounded).astype(FLOAT32) * b.known(scale)
    mean = x.mean if gains is None else x.mean * gains
    by_channel = layer.arranged(error).sum(3) / (math.prod(op.window.strides) if isinstance(op, ConvTranspose) else 1)
    return (by_channel @ mean.reshape(len(by_channel), -1, 1)).ravel().astype(FLOAT32)
