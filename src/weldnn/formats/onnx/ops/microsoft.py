"""The fused float operators that onnxruntime's optimisers write. Each is taken apart, and the passes fuse it anew."""

import math
from typing import Any, Literal

from weldnn.formats.onnx.ops import linear, norms, pointwise, sampling, shapes, windows
from weldnn.formats.onnx.ops.attention import attention
from weldnn.formats.onnx.ops.common import channels_first, channels_last_again, positions
from weldnn.formats.onnx.table import NEWEST_OPSET, Floats, Ints, converts, find
from weldnn.graph import activations
from weldnn.graph.core import Value
from weldnn.graph.ops.reduce import Softmax
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, normalize_axis, require

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "ParametricSoftplus",
    "Relu",
    "ScaledTanh",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]

converts("com.microsoft.GridSample")(sampling.grid_sample)
converts("com.microsoft.Trilu")(shapes.triangle)


def _plus(x: Value, term: Value | None) -> Value:
    return x if term is None else x + term


def _activated(b: Tracer, x: Value, name: str, listed: Floats = (), **named: float | None) -> Value:
    """The parameters are given in the order of the operator's attributes, or by their names."""
    if name == "Clip":
        require(len(listed) == 2, "Clip takes two parameters")
        return pointwise.clip(b, x, b.constant(listed[0]), b.constant(listed[1]), opset=NEWEST_OPSET)
    if not (converter := find(name, NEWEST_OPSET)):
        return x
    given = dict(zip(converter.attributes, listed, strict=False)) | {k: v for k, v in named.items() if v is not None}
    return converter.function(b, x, **dict(converter.check(name, NEWEST_OPSET, [x], 1, given)))


@converts("com.microsoft.FusedConv", wraps=windows.conv)
def fused_conv(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    **attributes: Any,
) -> Value:
    return _activated(b, _plus(windows.conv(b, x, w, bias, **attributes), addend), activation, activation_params)


@converts("com.microsoft.FusedGemm", wraps=linear.gemm)
def fused_gemm(
    b: Tracer,
    x: Value,
    w: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    y = linear.gemm(b, x, w, c, **attributes)
    return _activated(b, y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


def _matrices(b: Tracer, x: Value, transposed: int, rows_first: int) -> Value:
    """With `rows_first`, the batch's axes lie between the rows and the columns."""
    order = [*range(1, x.rank - 1), 0, x.rank - 1] if rows_first and x.rank > 1 else list(range(x.rank))
    return b.transpose(x, order[:-2] + order[:-3:-1] if transposed else order)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: Tracer,
    x: Value,
    w: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    y = linear.matmul(b, _matrices(b, x, transA, transBatchA), _matrices(b, w, transB, transBatchB))
    return y if alpha == 1 else y * alpha


@converts("com.microsoft.NhwcConv", wraps=windows.conv)
def conv_channels_last(b: Tracer, x: Value, w: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return channels_last_again(b, windows.conv(b, channels_first(b, x), channels_first(b, w), bias, **attributes))


@converts("com.microsoft.NhwcMaxPool", wraps=windows.max_pool)
def max_pool_channels_last(b: Tracer, x: Value, **attributes: Any) -> Value:
    return channels_last_again(b, windows.max_pool(b, channels_first(b, x), **attributes)[0])


converts("com.microsoft.Gelu")(lambda b, x: activations.gelu(x))
converts("com.microsoft.BiasGelu")(lambda b, x, bias: activations.gelu(x + bias))
converts("com.microsoft.FastGelu")(lambda b, x, bias=None: activations.gelu(_plus(x, bias), approximate=True))
converts("com.microsoft.BiasAdd")(lambda b, x, bias, skip: x + bias + skip)


@converts("com.microsoft.QuickGelu")
def quick_gelu(b: Tracer, x: Value, *, alpha: float = 1.702) -> Value:
    return pointwise.swish(b, x, alpha=alpha)


@converts("com.microsoft.BiasSplitGelu")
def gated_gelu(b: Tracer, x: Value, bias: Value) -> Value:
    values, gates = b.split(x + bias, 2, -1)
    return values * activations.gelu(gates)


@converts("com.microsoft.BiasSoftmax")
def biased_softmax(b: Tracer, x: Value, bias: Value, *, is_inner_broadcast: bool, axis: int = 1) -> Value:
    """The shapes say what `is_inner_broadcast` does."""
    return b.apply(Softmax(tuple(range(normalize_axis(axis, x.rank), x.rank))), x + bias)


converts("SimplifiedLayerNormalization")(norms.rms_norm)


@converts("com.microsoft.SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    b: Tracer,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(x, bias) + skip
    return [*norms.layer_norm(b, total, scale, shift, epsilon=epsilon, outputs=3), total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization", outputs=4)
def skip_rms_norm(
    b: Tracer, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias) + skip
    inverse = norms.inverse_rms(b, b.cast(total, "float32"), (-1,), epsilon)
    return [norms.rms_norm(b, total, scale, epsilon=epsilon), inverse * 0, inverse, total]


@converts("com.microsoft.GroupNorm")
def group_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    activation: bool,
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Value:
    y = b.affine(b.group_norm(channels_first(b, x, channels_last), groups, epsilon), scale, shift)
    return channels_last_again(b, activations.swish(y) if activation else y, channels_last)


@converts("com.microsoft.SkipGroupNorm", outputs=2, wraps=group_norm)
def skip_group_norm(
    b: Tracer, x: Value, scale: Value, shift: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> tuple[Value, Value]:
    axis = -1 if attributes.get("channels_last", True) else 1
    if skip.rank == 2:
        skip = channels_last_again(b, b.reshape(skip, (*skip.shape, *[1] * (x.rank - 2))), axis == -1)
    total = b.affine(x, None, bias, axis) + skip
    return group_norm(b, total, scale, shift, **attributes), total


def _mask_bias(b: Tracer, mask: Value, k: Value, fill: float) -> Value:
    """From each sequence's length, or from ones and zeros for its keys or for each query's."""
    require(mask.rank in (2, 3) or mask.shape == k.shape[:1], f"a mask of shape {mask.shape} is not supported")
    seen = (
        b.cast(mask, BOOL) if mask.rank > 1 else positions(b, k.shape[1], 1, 2, mask.dtype) < b.reshape(mask, (-1, 1))
    )
    bias = b.map("where", seen, b.constant(0, k.dtype), fill)
    return b.reshape(bias, (bias.shape[0], 1, math.prod(bias.shape[1:-1]), bias.shape[-1]))


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: Tracer,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> Value:
    require(q.rank == k.rank == v.rank == 3, "the query, the key and the value must each have 3 axes")
    if bias is not None:
        q, k, v = map(Value.__add__, (q, k, v), b.split(bias, [x.shape[2] for x in (q, k, v)], 0))
    if mask is not None:
        score_bias = _plus(_mask_bias(b, mask, k, mask_filter_value), score_bias)
    heads: dict[str, Any] = {"q_num_heads": num_heads, "kv_num_heads": num_heads, "is_causal": unidirectional}
    return attention(b, q, k, v, score_bias, scale=scale or None, opset=23, outputs=1, **heads)[0]


@converts("com.microsoft.Attention", wraps=multi_head_attention)
def projected_attention(
    b: Tracer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    **attributes: Any,
) -> Value:
    require(past is None, "past keys and values are not supported")
    q, k, v = b.split(_plus(b.matmul(x, w), bias), qkv_hidden_sizes or 3, -1)
    return multi_head_attention(b, q, k, v, None, mask, score_bias, **attributes)
