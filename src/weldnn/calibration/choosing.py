"""From what was measured to scales."""

from collections.abc import Mapping, Sequence

from weldnn.calibration.grids import Group, gains_at, grids_of
from weldnn.calibration.observing import input_of
from weldnn.calibration.statistics import Statistics
from weldnn.calibration.survey import Layer, Survey
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.scales import Scales
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, Array
from weldnn.passes.calibrated import evened_weights, rounded_weights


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
        self.grids = [grids_of(group, precision) for group in self._groups]

    def scales(self, sensitive: Mapping[int, float]) -> Scales:
        """Without these groups, each of which has this error."""
        scales = Scales({}, {}, dict(self._reasons))
        for index, (group, grids) in enumerate(zip(self._groups, self.grids, strict=True)):
            if index in sensitive:
                reason = f"rounding its input would move the results by {sensitive[index]:.0%}"
                scales.reasons.update(_explained(group, reason))
                continue
            scales.tensors.update(grids)
            for layer, x in group.readers.items():
                if not layer.is_depthwise:
                    scales.layers[layer.key] = _shift(layer, gains_at(layer, grids), x, self._precision)
        return scales


def _explained(group: Group, reason: str) -> dict[str, str]:
    return {layer.key: reason for layer in group.readers}


def _groups(layers: list[Layer], statistics: Mapping[str, Statistics]) -> list[Group]:
    homes: dict[str, Group] = {}
    for layer in layers:
        group = Group(
            {key: statistics[key] for key in layer.sources.values()}, {layer: statistics[input_of(layer.key)]}
        )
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
    if not isinstance(op, Conv):
        return (mean @ error).astype(FLOAT32)
    error = error.reshape(op.groups, len(error) // op.groups, error.shape[1], -1).sum(3)
    return (error @ mean.reshape(op.groups, -1, 1)).ravel().astype(FLOAT32)
