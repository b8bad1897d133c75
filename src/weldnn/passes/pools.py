"""Rewrites that take an average earlier, so that less is computed and stored before it."""

import itertools

from weldnn.graph.core import Node, Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.pool import AveragePool
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.shape import Concat, View
from weldnn.passes.rewrite import Rewriter, function_of

_MOST_TAPS, _MOST_STEPS = 4, 8


def _step(b: Rewriter, x: Value) -> tuple[Node, Value] | None:
    """The pointwise node that makes x for one reader, treating all pixels alike, and the one tensor that it reads."""
    if not (node := x.node) or not isinstance(node.op, Map | Quantize | Dequantize) or b.readers[x] > 1:
        return None
    varying = [value for value in node.inputs if not value.constant]
    alike = all(
        value.shape[2 - x.rank :] == (1,) * min(value.rank, x.rank - 2) for value in node.inputs if value.constant
    )
    return (node, varying[0]) if alike and len(varying) == 1 and varying[0].shape == x.shape else None


def _again(b: Rewriter, node: Node, x: Value) -> Value:
    with b.layer(*node.names, origin=node.origin):
        return b.apply(node.op, *(value if value.constant else x for value in node.inputs))


def _as_sum(b: Rewriter, op: AveragePool, x: Value) -> Value | None:
    """The average of a pointwise function that no launch before it can take in, as one pointwise launch."""
    steps: list[Node] = []
    while len(steps) < _MOST_STEPS and (found := _step(b, x)):
        steps.insert(0, found[0])
        x = found[1]
    if not (steps and function_of(steps[0].op)) or op.window.taps > _MOST_TAPS:
        return None
    if x.node and not isinstance(x.node.op, Concat | View):
        return None
    terms = []
    for tap in itertools.product(*map(range, op.window.size)):
        term = x
        for axis, (start, step, count) in enumerate(zip(tap, op.window.size, op.infer(x.type).shape[2:], strict=True)):
            term = b.slice(term, 2 + axis, start, step * count, step)
        for node in steps:
            term = _again(b, node, term)
        terms.append(term)
    return sum(terms[1:], terms[0]) * (1 / len(terms))


def average_earlier(b: Rewriter, op: AveragePool, inputs: tuple[Value, ...]) -> Value | None:
    """An average of windows that lie side by side comes before a 1x1 convolution, with the same result."""
    (x,), window = inputs, op.window
    if not (window.size == window.strides == window.spans) or any(map(any, window.pads)) or max(window.overhang) > 0:
        return None
    bias = found if (found := _step(b, x)) and function_of(found[0].op) == "add" else None
    conv = b.sole(product := bias[1] if bias else x, Conv)
    if not conv or not conv[0].is_pointwise or conv[1][0].shape[1] > 2 * x.shape[1] or window.taps == 1:
        return _as_sum(b, op, x)
    source, w = conv[1]
    pooled = _as_sum(b, op, source) or b.apply(op, source)
    b.absorb(product)
    y = b.apply(conv[0], pooled, w)
    return _again(b, bias[0], y) if bias else y


RULES = (average_earlier,)
