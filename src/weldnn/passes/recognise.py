"""Rewrites that find the operators that exporters spell out as several nodes."""

import math
from dataclasses import dataclass, field

from weldnn.graph.core import Value
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.conv import Conv, MatMul
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.reduce import Normalize, Reduce, Softmax, SoftmaxMean
from weldnn.graph.ops.shape import Reshape, Transpose, View
from weldnn.graph.types import FLOAT16, HALF_MAX, Shape, fits_half
from weldnn.passes.rewrite import Rewriter, operands, peak, producer

_LONGEST_CHAIN = 8
"""How many nodes are followed back between two parts of a pattern."""
_MOST_BINS = 1024


def _number(x: Value) -> float | None:
    return x.constant.array.item() if x.constant and x.type.size == 1 else None


def _scaling(x: Value) -> tuple[Value, float] | None:
    """The tensor and the finite factor, other than 0, of which x is the product."""
    for source, other, power in _factors(x):
        number = _number(other)
        if number and math.isfinite(number) and source.shape == x.shape and not source.constant:
            return source, number**power
    return None


def _factors(x: Value) -> list[tuple[Value, Value, int]]:
    if pair := operands(x, "mul"):
        return [(pair[0], pair[1], 1), (pair[1], pair[0], 1)]
    return [(pair[0], pair[1], -1)] if (pair := operands(x, "div")) else []


def _unscaled(b: Rewriter, x: Value, reach: int = _LONGEST_CHAIN) -> tuple[Value, float]:
    """x without the factors that were applied to it, before or after its views, and their product.

    A factor that may be what brings x into the range of half precision stays.
    """
    if reach and b.readers[x] <= 1:
        if (scaling := _scaling(x)) and scaling[0].fits_half:
            source, factor = _unscaled(b, scaling[0], reach - 1)
            b.absorb(x)
            return source, factor * scaling[1]
        if view := producer(x, View):
            source, factor = _unscaled(b, view[1][0], reach - 1)
            if source is not view[1][0]:
                return b.apply(view[0], source), factor
    return x, 1.0


def _same_matrices(x: Value) -> Value | None:
    """What x was made from by changing only its float type or its leading axes."""
    if x.node and isinstance(x.node.op, Reshape | Cast):
        (source,) = x.node.inputs
        return source if source.shape[-2:] == x.shape[-2:] and source.dtype.kind == "f" else None
    return None


@dataclass
class _Scores:
    """`product * scale` plus the terms. Each term has its own factor, and the sum that it was added in."""

    product: Value
    scale: float = 1.0
    terms: list[tuple[Value, float, Value]] = field(default_factory=list)
    chain: list[Value] = field(default_factory=list)


def _scores(b: Rewriter, x: Value, reach: int = _LONGEST_CHAIN) -> _Scores | None:
    if not reach or b.readers[x] > 1:
        return None
    found = None
    if producer(x, MatMul):
        found = _Scores(x)
    elif source := _same_matrices(x):
        found = _scores(b, source, reach - 1)
    elif (scaling := _scaling(x)) and (found := _scores(b, scaling[0], reach - 1)):
        found.scale *= scaling[1]
        found.terms = [(term, factor * scaling[1], home) for term, factor, home in found.terms]
    elif pair := operands(x, "add"):
        for source, term in pair, pair[::-1]:
            if source.shape == x.shape and (found := _scores(b, source, reach - 1)):
                found.terms.append((term, 1.0, x))
                break
    if found:
        found.chain.append(x)
    return found


def _without_nan_guard(b: Rewriter, x: Value) -> Value | None:
    """p, if x is `where(isnan(p), 0, p)`: how exporters make a query that is masked from every key give zeros."""
    if b.readers[x] > 1 or not (choice := operands(x, "where")) or _number(choice[1]) != 0:
        return None
    test, _, p = choice
    negated = operands(test, "bit_not")
    alone = b.readers[test] <= 1 and b.readers[p] <= 3
    return p if negated and alone and operands(negated[0], "equal") == (p, p) and p.shape == x.shape else None


def _refined(shape: Shape, home: Shape, batch: Shape) -> Shape | None:
    """A shape that broadcasts to `home`'s leading axes, with those split so that it broadcasts to `batch`."""
    own, left, sizes = (1,) * (len(home) - len(shape)) + shape, list(batch), list[int]()
    for size, whole in zip(own[:-2], home[:-2], strict=True):
        covered = 1
        while covered < whole and left:
            covered *= left[0]
            sizes.append(left.pop(0) if size > 1 else min(left.pop(0), 1))
        if covered != whole:
            return None
    return (*sizes, *left, *own[-2:]) if math.prod(left) == 1 else None


def attention(b: Rewriter, op: MatMul, inputs: tuple[Value, ...]) -> Value | None:
    """A product, scaled and with masks added, a softmax and a second product."""
    if inputs[0].dtype.kind != "f":
        return None
    weights, v = inputs
    x, chain, guarded = weights, [], False
    for _ in range(_LONGEST_CHAIN):
        if source := _without_nan_guard(b, x):
            guarded = True
        elif not (source := _same_matrices(x)) or (b.readers[x] > 1 and not guarded):
            break
        if guarded and b.readers[source] > (1 if _same_matrices(x) else 3):
            return None
        chain.append(x)
        x = source
    softmax = producer(x, Softmax)
    if not softmax or softmax[0] != Softmax((x.rank - 1,)) or (b.readers[x] > 1 and not guarded):
        return None
    if not (scores := _scores(b, softmax[1][0])) or not scores.product.node or x.type.size == 0:
        return None
    product, result = scores.product, op.infer(weights.type, v.type)
    parts = [(value, product) for value in scores.product.node.inputs] + [(v, weights)]
    parts += [(term, home) for term, _, home in scores.terms]
    if result.shape[:-1] != weights.shape[:-1] or any(
        value.dtype != v.dtype or not value.type.size for value, _ in parts
    ):
        return None
    # Shifted windows add their mask with the batch split into pictures and windows. Then everything is split so.
    batch = max((home.shape[:-2] for _, home in parts), key=lambda sizes: sum(n > 1 for n in sizes))
    shapes = [shape for value, home in parts if (shape := _refined(value.shape, home.shape, batch))]
    if len(shapes) < len(parts):
        return None
    masks = [peak(term) * abs(factor) for term, factor, _ in scores.terms if term.constant]
    if v.dtype == FLOAT16 and (sum(masks) > HALF_MAX or not all(fits_half(f) for _, f, _ in scores.terms)):
        return None  # The masks would be scaled and added up in float16.

    for value in *chain, x, *reversed(scores.chain):
        b.absorb(value)
    (q, q_scale), (k, k_scale) = (_unscaled(b, value) for value, _ in parts[:2])
    q, k, v = (b.reshape(value, shape) for value, shape in zip((q, k, v), shapes, strict=False))
    terms = [
        b.reshape(term if factor == 1 else term * factor, shape)
        for (term, factor, _), shape in zip(scores.terms, shapes[3:], strict=True)
    ]
    k = b.transpose(k, (*range(k.rank - 2), -1, -2))
    bias = [sum(terms[1:], terms[0])] if terms else []
    return b.reshape(b.apply(Attention(scores.scale * q_scale * k_scale, guarded), q, k, v, *bias), result.shape)


def transposed_attention(b: Rewriter, op: MatMul, inputs: tuple[Value, ...]) -> Value | None:
    """Convolutional networks have the pixels last, and multiply the values by the transposed softmax."""
    v, found = inputs[0], b.sole(inputs[1], Transpose)
    order = (*range(v.rank - 2), v.rank - 1, v.rank - 2)
    if not found or found[0].order != order:
        return None
    y = attention(b, op, (found[1][0], b.transpose(v, order)))
    return y and b.transpose(y, order)


def softmax_mean(b: Rewriter, op: Conv | MatMul, inputs: tuple[Value, ...]) -> Value | None:
    """One filter on a softmax is the mean of a distribution over bins, which is how detectors give boxes' sides."""
    (p, w), axis = inputs, 1 if isinstance(op, Conv) else inputs[0].rank - 1
    if not (found := b.sole(p, Softmax)) or found[0] != Softmax((axis,)) or not w.constant or w.rank > p.rank:
        return None
    if not 0 < w.type.size == p.shape[axis] <= _MOST_BINS or (isinstance(op, Conv) and not op.is_pointwise):
        return None
    b.absorb(p)
    return b.apply(SoftmaxMean((axis,)), found[1][0], b.reshape(w, (-1, *[1] * (p.rank - 1 - axis))))


def _mean_of(x: Value) -> tuple[tuple[int, ...], Value] | None:
    found = producer(x, Reduce)
    return (found[0].axes, found[1][0]) if found and found[0].kind == "mean" else None


def _centred(x: Value) -> tuple[tuple[int, ...], Value] | None:
    """The axes and the tensor, if x is that tensor less its mean."""
    pair = operands(x, "sub")
    return mean if pair and (mean := _mean_of(pair[1])) and mean[1] is pair[0] else None


def _root(square: Value) -> Value | None:
    if (pair := operands(square, "pow")) and _number(pair[1]) == 2:
        return pair[0]
    return pair[0] if (pair := operands(square, "mul")) and pair[0] is pair[1] else None


def layer_norm(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """`(x - mean) / sqrt(variance + eps)`, as it is written before opset 17 and by hand."""
    if op.function != "div" or not (centred := _centred(inputs[0])) or not (under := operands(inputs[1], "sqrt")):
        return None
    pair = operands(under[0], "add") or ()
    for variance, constant in (pair, pair[::-1]) if pair else ():
        eps, mean = _number(constant), _mean_of(variance)
        root = _root(mean[1]) if mean and mean[0] == centred[0] else None
        if mean and root and _centred(root) == centred and eps and eps > 0 and inputs[1].rank == centred[1].rank:
            first_mean = (operands(root, "sub") or ())[1]
            for value in inputs[1], under[0], variance, mean[1], root, inputs[0], first_mean:
                b.absorb(value)
            return b.apply(Normalize(centred[0], eps=eps), centred[1])
    return None


def gelu_argument(b: Rewriter, op: Map, inputs: tuple[Value, ...]) -> Value | None:
    """GELU is exported with a division by √2. An exact quotient costs many instructions, and `erf` needs none."""
    if op.function == "erf" and operands(inputs[0], "div") and (scaling := _scaling(inputs[0])):
        b.absorb(inputs[0])
        return b.map("erf", scaling[0] * scaling[1]) if 1e-3 < abs(scaling[1]) < 1e3 else None
    return None


RULES = (attention, transposed_attention, softmax_mean, layer_norm, gelu_argument)
