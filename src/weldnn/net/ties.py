"""Letting the reference break near ties as a device did.

Rounding may decide which of two close values ranks first, and all that is gathered with their indices then differs by
far more than rounding. So the reference takes over each of the device's choices that its own values nearly bear out.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op, Primitive, as_tuple
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.fused import Fused, anchor_of
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.pool import MaxPool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.types import FLOAT32, Array


def choices(graph: Graph) -> dict[Node, Value]:
    """The indices and masks that are chosen by floats' order. Of comparisons, those that select what is ranked."""
    found, users, ranked = {}, graph.users(), set[Value]()
    for node in reversed(graph.nodes):
        op = anchor_of(node)[0]
        if isinstance(op, TopK | Suppress) or not ranked.isdisjoint(node.outputs):
            ranked.update(node.inputs)
        match op:
            case TopK() | MaxPool():
                result = 1
            case Suppress(eta=1) | Reduce(kind="argmax" | "argmin"):
                result = 0
            case Map(function="less" | "less_equal") if node.outputs[0] in ranked:
                result = 0
            case _:
                continue
        results = node.op.results if isinstance(node.op, Fused) else range(len(node.outputs))
        value = dict(zip(results, node.outputs, strict=True)).get(result)
        if value and users[value] and node.inputs[0].dtype.kind == "f":
            found[node] = value
    return found


def following(graph: Graph, chosen: Mapping[Node, Array], tolerance: float, refused: list[Op]) -> Graph:
    """A graph to evaluate. Its operators add themselves to `refused` if one of their choices is no near tie."""

    def follower(node: Node) -> Node:
        op, new = anchor_of(node)[0], copy.copy(node)  # A node that is made anew would claim the outputs.
        assert isinstance(op, Primitive)
        following = _Following(op, chosen[node], tolerance, refused)
        new.op = replace(node.op, anchor=following) if isinstance(node.op, Fused) else following
        return new

    return replace(graph, nodes=[follower(node) if node in chosen else node for node in graph.nodes])


@dataclass(frozen=True)
class _Following(Primitive):
    op: Primitive
    chosen: Array
    tolerance: float
    refused: list[Op]

    def reference(self, x: Array, *others: Array) -> tuple[Array, ...]:
        *values, own = as_tuple(self.op.reference(x, *others))
        match self.op:
            case TopK(axis=axis, largest=largest):
                fair = self._ranks_as_high(x, own, axis, largest)
            case Reduce(axes=(axis,), kind=kind):
                fair = self._ranks_as_high(x, own, axis, kind == "argmax")
            case MaxPool():
                fair = self._pools_as_much(self.op, x, values[0], own)
            case Suppress():
                fair = self._suppresses_alike(self.op, x, others[0])
            case _:
                slack = self.tolerance * max(_scale(x), _scale(others[0]))
                fair = (self.chosen == own) | _near(x, others[0], slack)
        if not fair.all():
            self.refused.append(self.op)
        return *values, np.where(fair, self.chosen, own)

    def _ranks_as_high(self, x: Array, own: Array, axis: int, largest: bool) -> Array:
        """For each row, whether its indices are distinct, and each has nearly the value that belongs in its place."""
        inside = self.chosen.clip(0, x.shape[axis] - 1)
        picked, best = (np.take_along_axis(x, indices, axis) for indices in (inside, own))
        near = (inside == self.chosen) & _near(picked, best, self.tolerance * _scale(x if largest else -x))
        return near.all(axis, keepdims=True) & np.diff(np.sort(inside, axis), axis=axis).all(axis, keepdims=True)

    def _pools_as_much(self, op: MaxPool, x: Array, best: Array, own: Array) -> Array:
        places = np.arange(x.size).reshape(x.shape) % (x.size if op.indices == "flat" else x[0, 0].size)
        fair, slack = self.chosen == own, self.tolerance * _scale(x)
        for tap, place in zip(op.window.slide(x, 0), op.window.slide(places, -1), strict=True):
            fair |= (place >= 0) & (place == self.chosen) & _near(tap, best, slack)
        return fair

    def _suppresses_alike(self, op: Suppress, boxes: Array, candidates: Array) -> Array:
        """For each row, whether every box's fate suits its overlap with those kept before it, or nearly."""
        fair = np.ones((*candidates.shape[:-1], 1), bool)
        for row in np.ndindex(candidates.shape[:-1]):
            kept, low, high = self.chosen[row], boxes[row][:, :2], boxes[row][:, 2:]
            areas, worst = (high - low).prod(1), np.zeros(len(kept))
            for i in np.flatnonzero(kept):
                shared = (np.minimum(high, high[i]) - np.maximum(low, low[i])).clip(0).prod(1)
                worst[i + 1 :] = np.fmax(worst, shared / (areas + areas[i] - shared))[i + 1 :]
            eligible = candidates[row] & (kept.cumsum() - kept < (len(kept) if op.limit is None else op.limit))
            excess = np.where(eligible, worst - op.overlap, np.inf)
            fair[row] = np.where(kept, excess <= self.tolerance, excess > -self.tolerance).all()
        return fair


def _scale(x: Array) -> float:
    """What rounding is a share of. It is not the largest magnitude, which may be that of a mask such as -1e9."""
    distinct = np.unique(x[np.isfinite(x)].astype(FLOAT32))
    return float(max(abs(distinct[-1]), np.quantile(abs(distinct), 0.5, method="lower"))) if distinct.size else 0


def _near(a: Array, b: Array, slack: float) -> Array:
    return np.isclose(a, b, rtol=0, atol=slack, equal_nan=True)
