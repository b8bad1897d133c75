"""Which tensors may be stored in half precision.

The caller vouches that the operands and results of the model's convolutions and matrix products fit it. Nothing is
assumed of any other tensor, such as a square, a masked score or a long sum. One of those is marked if

- it only goes on, by selection, into marked tensors, which would round it anyway; or
- it cannot overflow, and nothing magnifies what it could lose by underflow.

Marks are made on the model as it was written, and a rewrite's result inherits those of the tensor that it replaces.
"""

import functools
import itertools
import math
from collections import defaultdict
from types import UnionType

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.index import Gather
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.resample import Interpolate, Take
from weldnn.graph.ops.shape import Concat, Pad, Slice, View
from weldnn.graph.scalar import FUNCTIONS
from weldnn.graph.types import FLOAT16, HALF_MAX, fits_half
from weldnn.passes.rewrite import function_of

Interval = tuple[float, float]

_ANY = -math.inf, math.inf
_LARGEST_BIAS = 256
"""A constant up to this size that is added to a product is taken as part of it. A larger one may be a mask."""
_MOST_GAIN = 8
"""How much an error from underflow may grow on its way to a tensor that fits."""

_SELECTING = {"max", "min", "abs", "neg", "where"}
_GENTLE = {"add", "sub", "tanh", "sigmoid", "erf", "softplus", "swish", "mish", *_SELECTING}
"""Their slope is at most about 1, and their extremes lie at an interval's ends, at 0 or near it."""

_MOVING = (View, Concat, Pad, Take, Gather, MaxPool, MaxUnpool)
_TO_HALF = Cast(FLOAT16)


def _floats(values: tuple[Value, ...]) -> list[Value]:
    return [value for value in values if value.dtype.kind == "f"]


def _selects(node: Node) -> bool:
    """Whether each element of the result is one of the float inputs', or a fill. Rounding commutes with that."""
    op = node.op
    if isinstance(op, Map):
        return op.function in _SELECTING
    if isinstance(op, Reduce):
        return op.kind in ("max", "min")
    if isinstance(op, Cast):
        return node.outputs[0].dtype.kind == node.inputs[0].dtype.kind == "f"
    return isinstance(op, _MOVING)


def _averages(node: Node) -> bool:
    return isinstance(node.op, AveragePool) or (isinstance(node.op, Reduce) and node.op.kind == "mean")


def _fill(node: Node) -> float:
    return node.op.value if isinstance(node.op, Pad) else node.op.fill if isinstance(node.op, Take) else 0


def _sources(graph: Graph, through: type | UnionType) -> set[Value]:
    """Products' operands and float16 ports, and the tensors that go into them whole through these operators."""
    found = {value for value in (*graph.inputs.values(), *graph.outputs.values()) if value.dtype == FLOAT16}
    for node in reversed(graph.nodes):
        if isinstance(node.op, PRODUCTS):
            found.update(_factors(node))
        elif node.outputs[0] in found and isinstance(node.op, through) and not isinstance(node.op, Slice):
            found.update(node.inputs)
    return found


def _vouched_for(graph: Graph) -> set[Value]:
    """Products' operands and results, what is declared float16, and what is selected or averaged from those."""
    known = _sources(graph, View)
    products = set[Value]()
    for node in graph.nodes:
        result = node.outputs[0]
        if isinstance(node.op, PRODUCTS) or (isinstance(node.op, View) and node.inputs[0] in products):
            products.add(result)
        if function_of(node.op) == "add" and not products.isdisjoint(node.inputs):
            inherits = any(x.constant and x.constant.peak <= _LARGEST_BIAS for x in node.inputs)
        elif (_selects(node) or _averages(node)) and fits_half(_fill(node)):
            inputs = _floats(node.inputs)
            inherits = all(fits_half(x.constant.peak) if x.constant else x in known for x in inputs)
        else:
            inherits = False
        if (inherits or result in products or node.op == _TO_HALF) and result.dtype.kind == "f":
            known.add(result)
    return known


def _factors(product: Node) -> tuple[Value, ...]:
    assert isinstance(product.op, PRODUCTS)
    exact = product.op.exact_inputs
    return tuple(value for index, value in enumerate(product.inputs) if index not in exact) if exact else product.inputs


def image(node: Node, intervals: list[Interval]) -> Interval:
    """Where a node's result lies, given where its float inputs do."""
    function = function_of(node.op)
    if function == "div" and intervals[1][0] * intervals[1][1] > 0:
        function, intervals = "mul", [intervals[0], (1 / intervals[1][1], 1 / intervals[1][0])]
    if function == "mul" or (function in _GENTLE and function != "where"):
        return _image_under(function, *intervals)
    if _selects(node) or _averages(node):
        ends = [_fill(node), *itertools.chain(*intervals)]
        return min(ends), max(ends)
    return _ANY


@functools.lru_cache(maxsize=1024)
def _image_under(function: str, *intervals: Interval) -> Interval:
    points = [(low, high, min(max(low, 0), high)) for low, high in intervals]
    with np.errstate(all="ignore"):
        results = FUNCTIONS[function].reference(*np.array(list(itertools.product(*points))).T)
    low, high = float(results.min()), float(results.max())
    return _ANY if math.isnan(low) else (low - (function in ("swish", "mish")), high)


def interval_of(constant: Constant) -> Interval:
    if constant.type.size == 1 and not math.isnan(number := constant.array.item()):
        return number, number
    return -constant.peak, constant.peak


class _Intervals(dict[Value, Interval]):
    def __missing__(self, value: Value) -> Interval:
        return interval_of(value.constant) if value.constant else _ANY

    def peak(self, value: Value) -> float:
        return max(map(abs, self[value]))


def _slope(node: Node, x: Value, intervals: _Intervals) -> float:
    """How much the node can magnify an error in x."""
    if len(node.outputs) > 1:  # Rounding could move an index.
        return math.inf
    if _selects(node) or _averages(node) or isinstance(node.op, Interpolate):
        return 1
    if function_of(node.op) == "mul":
        return intervals.peak(node.inputs[node.inputs[0] is x])
    if function_of(node.op) == "div" and x is not node.inputs[1]:
        low, high = intervals[node.inputs[1]]
        return 1 / min(abs(low), abs(high)) if low * high > 0 else math.inf
    return 1 if isinstance(node.op, Map) and node.op.function in _GENTLE else math.inf


def mark_half_range(graph: Graph) -> Graph:
    """Sets `fits_half` on a concrete graph's values."""
    known = _vouched_for(graph)
    bounded = known | _sources(graph, View | Concat | Pad)  # A part cannot overflow, but may be far below the whole.
    intervals = _Intervals(dict.fromkeys((x for x in bounded if not x.constant), (-HALF_MAX, HALF_MAX)))
    for node in graph.nodes:
        if (result := node.outputs[0]) not in bounded and result.dtype.kind == "f" and (inputs := _floats(node.inputs)):
            intervals[result] = image(node, [intervals[x] for x in inputs])

    gains: dict[Value, float] = defaultdict(float, dict.fromkeys(graph.outputs.values(), math.inf))
    for node in reversed(graph.nodes):
        gain = 1 if node.outputs[0] in known else gains[node.outputs[0]]
        for x in node.inputs:
            if not x.constant and x not in known and x.dtype.kind == "f":
                slope = _slope(node, x, intervals)
                gains[x] = max(gains[x], slope and gain and slope * gain)

    for value in intervals:
        value.bound = intervals.peak(value)
    for value in known.union(x for x in gains if gains[x] <= _MOST_GAIN and intervals.peak(x) < HALF_MAX + 16):
        value.fits_half = True
    return spread_half_range(graph)


def spread_half_range(graph: Graph) -> Graph:
    """Marks products' operands, and what is only selected into marked tensors. Rewrites make new ones of both."""
    needed = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        for value in node.outputs:
            if value not in needed and value.dtype.kind == "f":
                value.fits_half = True
        if isinstance(node.op, PRODUCTS):
            for value in _factors(node):
                value.fits_half = True
        if not (len(node.outputs) == 1 and node.outputs[0].fits_half and _selects(node)):
            needed.update(node.inputs)
    return graph
