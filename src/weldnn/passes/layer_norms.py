"""Layer norm folded into the dense layers after it, so that its result is never written.

Weights that sum to zero over their inputs ignore a row's mean. They also take the norm's scale, and its shift becomes a
bias. What is left is one factor for each row, which the product's epilogue applies.
"""

from weldnn.graph.core import Graph, Value
from weldnn.graph.ops.conv import MatMul
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Map
from weldnn.graph.ops.reduce import Normalize, NormalizingFactor
from weldnn.graph.ops.shape import Concat, Transpose
from weldnn.graph.options import Options
from weldnn.graph.types import FLOAT32, HALF_MAX, HALF_TINY
from weldnn.passes.rewrite import Rewriter, operands, producer, rewrite

_WIDEST = 16384
_LEAST_ELEMENTS = 1 << 20
"""A smaller norm's time is its launch's, which stays."""


def _without(b: Rewriter, x: Value, function: str) -> tuple[Value, Value | None]:
    """What x was before a constant along its last axis was applied to it, and that constant."""
    pair = operands(x, function)
    fits = pair and pair[1].constant and pair[1].shape == x.shape[-1:] and b.readers[pair[0]] <= 1
    return (pair[0], pair[1]) if pair and fits and pair[0].shape == x.shape else (x, None)


def _has_even_rows(x: Value) -> bool:
    """Whether a dense layer is likely to read it without a copy: a launch's own result, with the channels last."""
    if found := producer(x, Transpose):
        x = found[1][0] if found[0].order == (0, *range(2, x.rank), 1) else x
    return x.node is not None and isinstance(x.node.op, (*PRODUCTS, Map, Concat))


def fold_layer_norm(b: Rewriter, op: MatMul, inputs: tuple[Value, ...]) -> Value | None:
    y, w = inputs
    scaled, shift = _without(b, y, "add")
    normalized, scale = _without(b, scaled, "mul")
    if not (found := producer(normalized, Normalize)) or y.dtype != FLOAT32:
        return None
    norm, (x,) = found
    if not (norm.variance and norm.axes == (x.rank - 1,) and x.shape[-1] <= _WIDEST and x.type.size >= _LEAST_ELEMENTS):
        return None
    # The product takes x as it is, so it must be stored in half precision anyway.
    if not (x.fits_half and _has_even_rows(x)):
        return None
    for user in b.users.get(y, [None]):
        weights = user.inputs[1] if user and isinstance(user.op, MatMul) else None
        if not (weights and weights.constant and weights.rank == 2 and _still_fit(weights, scale)):
            return None
    if (norm, x) not in b.made:
        with b.layer(*normalized.node.names if normalized.node else ()):
            b.made[norm, x] = b.apply(NormalizingFactor(norm), x)
    b.absorb(y)
    b.absorb(scaled)
    folded = w * b.reshape(scale, (-1, 1)) if scale else w
    result = b.apply(op, x, folded - b.reduce(folded, "mean", [0])) * b.made[norm, x]
    if not shift:
        return result
    bias = b.reshape(b.matmul(b.reshape(shift, (1, -1)), w), [-1])
    b.made[merge_biases, shifted := result + bias] = result, bias
    return shifted


def merge_biases(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """The layer's own bias joins what the norm's shift has become."""
    x, *others = sorted(inputs, key=lambda value: bool(value.constant))
    if op.function != "add" or not others[0].constant or b.readers[x] > 1 or (merge_biases, x) not in b.made:
        return None
    b.absorb(x)
    product, bias = b.made[merge_biases, x]
    return product + (bias + others[0])


def _still_fit(w: Value, scale: Value | None) -> bool:
    """Whether half precision holds the folded weights well, losing far less by underflow than by rounding."""
    assert w.constant
    peaks = w.constant.peaks(0) * (abs(scale.constant.array) if scale and scale.constant else 1)
    return bool(2 * peaks.max() <= HALF_MAX and peaks.max() >= 256 * HALF_TINY)


def fold_layer_norms(graph: Graph, options: Options) -> Graph:
    """In fp16 only: there, cancelling a mean in the product loses no more digits than storing x has."""
    if options.precision != "fp16" or options.keep_fp32 or not any(isinstance(n.op, Normalize) for n in graph.nodes):
        return graph
    return rewrite(graph, (fold_layer_norm, merge_biases))
