"""Scaled dot-product attention."""

from dataclasses import dataclass

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.types import Array, TensorType, broadcast, require


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(q kᵀ * scale + bias) v`, for q (..., M, D), k (..., N, D), v (..., N, E) and an optional bias.

    The leading axes broadcast, and so does the bias to (..., M, N).
    """

    scale: float
    zero_if_masked: bool = True
    """Whether a row whose scores are all -inf gives zeros. A softmax of its own would give NaN."""

    exact_inputs = (3,)

    def infer(self, q: TensorType, k: TensorType, v: TensorType, bias: TensorType | None = None) -> TensorType:
        types = {t.dtype for t in (q, k, v, bias) if t}
        require(len(types) == 1 and q.dtype.kind == "f", "the operands must have one float type")
        fits = min(q.rank, k.rank, v.rank) >= 2 and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
        require(fits, f"queries {q.shape}, keys {k.shape} and values {v.shape} do not match")
        scores = (*broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
        require(not bias or broadcast(bias.shape, scores) == scores, f"the mask does not suit scores of {scores}")
        return q.with_shape((*scores[:-1], v.shape[-1]))

    def reference(self, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
        scores = (q * self.scale) @ k.swapaxes(-1, -2)
        if bias is not None:
            scores = scores + bias
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(-1, keepdims=True)
        return (weights @ v) / (np.maximum(total, 1) if self.zero_if_masked else total)

    def __str__(self) -> str:
        return "attention"
