"""Matrix products."""

import math
import re
from collections import Counter

import numpy as np

from weldnn.formats.onnx.ops.common import broadcast_to
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, broadcast, require


@converts("MatMul")
def matmul(b: Tracer, x: Value, w: Value) -> Value:
    """A vector is a row on the left and a column on the right, and its extra axis is dropped again."""
    y = b.matmul(b.reshape(x, (1, *x.shape)) if x.rank == 1 else x, b.reshape(w, (*w.shape, 1)) if w.rank == 1 else w)
    return b.reshape(y, y.shape[:-2] + x.shape[-2:-1] + (w.shape[-1:] if w.rank > 1 else ()))


@converts("Gemm")
def gemm(
    b: Tracer,
    x: Value,
    w: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(w.rank == 2 and x.rank >= 1 + bool(transA), "B must be a matrix, and so must A to be transposed")
    x = b.transpose(x, (*range(x.rank - 2), -1, -2)) if transA else x
    is_exact = x.dtype.kind == "f" or (alpha.is_integer() and beta.is_integer())
    dtype = x.dtype if is_exact else np.promote_types(x.dtype, FLOAT32)
    if c is not None and beta != 0:  # First, so that it joins the product's launch: a GPU stores no float64.
        c = b.cast(c, dtype) if beta == 1 else b.cast(c, dtype) * beta
    y = b.cast(matmul(b, x, b.transpose(w, (1, 0)) if transB else w), dtype)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        require(
            c.rank <= y.rank and all(m == 1 or m == n for m, n in zip(c.shape[::-1], y.shape[::-1], strict=False)),
            f"C has shape {c.shape}, and the product {y.shape}",
        )
        y = y + c
    return b.cast(y, x.dtype)


class Term:
    """A factor of an Einstein sum: a tensor with one label for each axis."""

    def __init__(self, b: Tracer, value: Value, labels: list[str]) -> None:
        self.b, self.value, self.labels = b, value, labels

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def ordered(self, labels: list[str]) -> Value:
        return self.b.transpose(self.value, map(self.labels.index, labels))

    def diagonal(self) -> "Term":
        """The term with each label once."""
        b, repeated = self.b, [label for label, count in Counter(self.labels).items() if count > 1]
        if not repeated:
            return self
        pair = [axis for axis, label in enumerate(self.labels) if label == repeated[0]][:2]
        order = [axis for axis in range(self.value.rank) if axis not in pair] + pair
        square = b.transpose(self.value, order)
        require(square.shape[-1] == square.shape[-2], f"the axes labelled {repeated[0]} differ in size")
        line = b.slice(b.flatten(square, -2, -1), -1, None, None, square.shape[-1] + 1)
        return Term(b, line, [self.labels[axis] for axis in order[:-1]]).diagonal()

    def summed(self, kept: set[str]) -> "Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = self.b.reduce(self.value, "sum", axes, keepdims=False) if axes else self.value
        return Term(self.b, value, [label for label in self.labels if label in kept])

    def times(self, other: "Term", kept: set[str]) -> "Term":
        """One batched matrix product, which sums over the shared labels that are not kept."""
        b, left, right = self.b, self.summed(kept | {*other.labels}), other.summed(kept | {*self.labels})
        shared = [label for label in left.labels if label in right.labels]
        batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
        rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
        sizes = left.sizes | right.sizes | {k: broadcast((left.sizes[k],), (right.sizes[k],))[0] for k in shared}

        def matrices(term: Term, first: list[str], second: list[str]) -> Value:
            leading, extents = [term.sizes[k] for k in batch], [[sizes[k] for k in part] for part in (first, second)]
            whole = broadcast_to(b, term.ordered(batch + first + second), leading + extents[0] + extents[1])
            return b.reshape(whole, [*leading, *map(math.prod, extents)])

        x, w = matrices(left, rows, inner), matrices(right, inner, columns)
        labels = batch + rows + columns
        return Term(b, b.reshape(b.matmul(x, w) if inner else x * w, [sizes[k] for k in labels]), labels)


def _labels(subscript: str, dotted: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last, as they broadcast."""
    require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscript), f"{subscript!r} is not a subscript")
    before, dots, after = subscript.partition("...")
    return [*before, *(str(n) for n in range(dotted if dots else 0, 0, -1)), *after]


@converts("Einsum")
def einsum(b: Tracer, *inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    subscripts, terms = left.split(","), []
    require(len(subscripts) == len(inputs), f"{equation!r} does not have {len(inputs)} factors")
    dotted = [x.rank - len(subscript.replace(".", "")) for x, subscript in zip(inputs, subscripts, strict=True)]
    for x, subscript, count in zip(inputs, subscripts, dotted, strict=True):
        labels = _labels(subscript, count)
        require(len(labels) == x.rank, f"{subscript!r} does not suit a tensor of rank {x.rank}")
        terms.append(Term(b, x, labels).diagonal())
    implied = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    output = _labels(right if arrow else implied, max(dotted))
    present = {label for term in terms for label in term.labels}
    require(len(present.intersection(output)) == len(output), f"the result of {equation!r} has a new or repeated label")
    result = terms[0]
    for index in range(1, len(terms)):
        result = result.times(terms[index], set(output).union(*(term.labels for term in terms[index + 1 :])))
    return result.summed(set(output)).ordered(output)
