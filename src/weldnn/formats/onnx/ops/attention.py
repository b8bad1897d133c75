"""Attention."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.defined import by_definition
from weldnn.formats.onnx.table import converts
from weldnn.graph.core import Value
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, Unsupported, require


@converts("Attention", since=23, outputs=4)
def attention(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11] | None = None,
    opset: int,
    outputs: int,
) -> list[Value]:
    """What vision models use is one primitive. Caches, windows, capping and extra outputs go by ONNX's definition."""
    require(q.rank == k.rank == v.rank in (3, 4), "Q, K and V must all have rank 3 or all have rank 4")
    require(min(scale or 0, softcap) >= 0, "scale and softcap must not be negative")
    windows = {"left_window_size": left_window_size, "right_window_size": right_window_size}
    windows = {name: size for name, size in windows.items() if size != -1}
    short_mask = mask is not None and mask.shape[-1:] != k.shape[-2:-1]
    if past_key or past_value or key_counts or windows or softcap or short_mask or outputs > 1 or v.dtype != q.dtype:
        return by_definition(
            "Attention",
            b,
            *(q, k, v, mask, past_key, past_value, key_counts),
            opset=opset,
            outputs=outputs,
            is_causal=int(is_causal),
            kv_num_heads=kv_num_heads,
            q_num_heads=q_num_heads,
            qk_matmul_output_mode=qk_matmul_output_mode,
            scale=scale,
            softcap=softcap,
            softmax_precision=softmax_precision,
            **windows,
        )
    packed = q.rank == 3
    if packed:
        q, k, v = _heads(b, q, q_num_heads), _heads(b, k, kv_num_heads), _heads(b, v, kv_num_heads)
    require(q.shape[1] % k.shape[1] == 0, f"{k.shape[1]} key heads do not divide {q.shape[1]} query heads")
    k, v = (b.apply(Repeat((1, q.shape[1] // x.shape[1], 1, 1)), x) for x in (k, v))
    op = Attention(1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    y = b.apply(op, q, k, v, *_bias(b, q, k, mask, is_causal))
    return [b.flatten(b.transpose(y, (0, 2, 1, 3)), 2, 3) if packed else y]


def _heads(b: Tracer, x: Value, count: int | None) -> Value:
    """(batch, length, heads × size) as (batch, heads, length, size)."""
    if not count or x.shape[2] % count:
        raise Unsupported(f"an input of rank 3 needs a number of heads that divides {x.shape[2]}, not {count}")
    return b.transpose(b.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def _bias(b: Tracer, q: Value, k: Value, mask: Value | None, causal: bool) -> list[Value]:
    """What is added to the scores, if anything is."""
    masks = [] if mask is None else [mask]
    if causal:
        masks.append(b.constant(np.tri(q.shape[2], k.shape[2], dtype=BOOL)))
    zero = b.constant(0, q.dtype)
    terms = [b.map("where", m, zero, -math.inf) if m.dtype == BOOL else b.cast(m, q.dtype) for m in masks]
    return [terms[0] + terms[1]] if len(terms) == 2 else terms
