"""Normalisation."""

from typing import Literal

from weldnn.formats.onnx.ops.common import widened
from weldnn.formats.onnx.ops.reductions import p_norm
from weldnn.formats.onnx.table import Ints, converts
from weldnn.graph.core import Value
from weldnn.graph.ops.reduce import Normalize
from weldnn.graph.ops.response import LocalResponse
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, DType, normalize_axis


@converts("BatchNormalization", outputs=5)
def batch_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
    opset: int,
    outputs: int,
) -> list[Value]:
    """The terms' shapes say what `spatial` does. Before opset 14, more outputs than one mean training mode.

    That mode takes the batch's own statistics, as generators such as pix2pix do at inference too.
    """
    if not (training_mode or (7 <= opset < 14 and outputs > 1)):
        return [b.batch_norm(x, mean, var, scale, shift, epsilon)]
    axes, wide = (0, *range(1 + mean.rank, x.rank)), widened(b, x)
    centred = wide - (centre := b.reduce(wide, "mean", axes))
    own = [
        b.cast(b.reshape(term, mean.shape), mean.dtype) for term in (centre, b.reduce(centred * centred, "mean", axes))
    ]
    running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, var), own, strict=True)]
    return [b.affine(b.apply(Normalize(axes, eps=epsilon), x), scale, shift), *running, *own]


@converts("InstanceNormalization")
def instance_norm(b: Tracer, x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return b.affine(b.mvn(x, 2, eps=epsilon), scale, shift)


@converts("GroupNormalization")
def group_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    opset: int,
) -> Value:
    y = b.group_norm(x, num_groups, epsilon)
    if opset < 21 and scale.shape == (num_groups,):  # One term for each group; later, for each channel.
        scale, shift = (b.apply(Repeat((x.shape[1] // num_groups,)), term) for term in (scale, shift))
    return b.affine(y, scale, shift)


def _from_axis_on(x: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.rank), x.rank))


@converts("LayerNormalization", outputs=3)
def layer_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    outputs: int,
) -> list[Value]:
    axes = _from_axis_on(x, axis)
    y = b.apply(Normalize(axes, eps=epsilon), x) * scale
    results = [y if shift is None else y + shift]
    if outputs > 1:
        wide = widened(b, x)
        mean = b.reduce(wide, "mean", axes)
        results += [b.cast(term, stash_type) for term in (mean, inverse_rms(b, wide - mean, axes, epsilon))]
    return results


def inverse_rms(b: Tracer, x: Value, axes: Ints, epsilon: float) -> Value:
    return 1 / b.map("sqrt", b.reduce(x * x, "mean", axes) + epsilon)


@converts("RMSNormalization")
def rms_norm(
    b: Tracer, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Value:
    wide = widened(b, x)
    return b.cast(wide * inverse_rms(b, wide, _from_axis_on(x, axis), epsilon), scale.dtype) * scale


@converts("MeanVarianceNormalization")
def mean_variance_norm(b: Tracer, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    return b.apply(Normalize(axes or tuple(range(x.rank)), eps_outside=epsilon), x)


@converts("LpNormalization")
def lp_norm(b: Tracer, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    wide = widened(b, x)
    norm = p_norm(b, wide, p, [axis])
    return b.cast(wide / b.map("where", b.map("equal", norm, 0), 1, norm), x.dtype)


@converts("LRN")
def local_response_norm(
    b: Tracer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return b.cast(b.apply(LocalResponse(size, alpha, beta, bias), widened(b, x)), x.dtype)
