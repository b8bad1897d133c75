"""A transformer's residual stream in fp16, scaled down so that it cannot overflow.

Each term is a product's result, and fits half precision. Their sum may not, but a sum of 32 does once it is divided by
32. If only normalisations read the sum, they undo that at no cost.
"""

import math
from dataclasses import replace

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.reduce import Normalize
from weldnn.graph.ops.shape import View
from weldnn.graph.options import Options
from weldnn.graph.trace import Copy, Tracer
from weldnn.graph.types import HALF_MAX, HALF_TINY
from weldnn.passes.rewrite import function_of

_MOST_DIVISOR = 256
_MARGIN = 8
"""A constant among the terms must be this many times the least that the divided sum holds with all its digits. Then
underflow loses less than rounding does."""
_LEAST_EPS = 1e-30


def _stream(graph: Graph) -> set[Value]:
    """The sums and their views that may not fit, and that go only into each other and into normalisations.

    It starts at the first that is normalised. Earlier ones, such as a product plus its bias, are seldom stored.
    """
    suitable, normalized, exact = list[Node](), set[Value](), set(graph.outputs.values())
    for node in reversed(graph.nodes):
        op, result = node.op, node.outputs[0]
        passes_on = function_of(op) == "add" or isinstance(op, View)
        if passes_on and result not in exact and not result.fits_half and result.bound <= _MOST_DIVISOR * HALF_MAX:
            suitable.append(node)
            normalized.update(node.inputs if isinstance(op, View) and result in normalized else ())
        elif isinstance(op, Normalize) and op.variance and not 0 < op.eps < _LEAST_EPS:
            normalized.update(node.inputs)
        else:
            exact.update(node.inputs)
    found = set[Value]()
    for node in reversed(suitable):
        if not found.isdisjoint(node.inputs) or (node.outputs[0] in normalized and not isinstance(node.op, View)):
            found.update(node.outputs)
    return found


def _constants(graph: Graph) -> dict[Value, float]:
    """For each sum, the largest constant among its terms."""
    peaks: dict[Value, float] = {}
    for node in graph.nodes:
        if function_of(node.op) == "add" or isinstance(node.op, View):
            peaks[node.outputs[0]] = max(x.constant.peak if x.constant else peaks.get(x, 0) for x in node.inputs)
    return peaks


def _divided(b: Tracer, node: Node, copy: Copy, divided: dict[Value, Value], factor: float) -> Value:
    """A node of the stream, divided. A term's factor comes after the sum where it can, to join the same launch."""
    if divided.keys().isdisjoint(node.inputs):
        return b.apply(node.op, *(copy[x] for x in node.inputs)) * factor
    return b.apply(node.op, *(divided.get(x) or copy[x] * factor for x in node.inputs))


def scale_streams(graph: Graph, options: Options) -> Graph:
    if options.precision != "fp16" or not any(isinstance(node.op, Normalize) for node in graph.nodes):
        return graph
    stream, constants = _stream(graph), _constants(graph)
    # Each stored sum is rounded, which may take it a little past its bound.
    bound = max((value.bound for value in stream), default=0) * (1 + len(stream) * 2**-11)
    divisor = 2 ** math.ceil(math.log2(max(bound / HALF_MAX, 1)))
    narrow = {value for value in stream if constants[value] >= _MARGIN * divisor * HALF_TINY}
    if not narrow:
        return graph
    b, divided = Tracer(), dict[Value, Value]()
    copy = Copy(b, graph)
    for node in graph.nodes:
        op, result = node.op, node.outputs[0]
        with b.layer(*node.names, origin=node.origin):
            if result in stream:
                divided[result] = _divided(b, node, copy, divided, 1 / divisor)
                divided[result].fits_half = result in narrow
            elif isinstance(op, Normalize) and node.inputs[0] in divided:
                op = replace(op, eps=op.eps / divisor**2, eps_outside=op.eps_outside / divisor)
                copy.record([result], [b.apply(op, divided[node.inputs[0]])])
            else:
                copy.record(node.outputs, b.repeat(node, [copy[x] for x in node.inputs]))
    return copy.finish(graph)
