"""Matrix products, normalisation and LSTM."""

from typing import Literal

from weldnn.formats.onnx.ops import linear as onnx
from weldnn.formats.onnx.ops.common import stack, unstack
from weldnn.formats.tensorflow.table import MOST_OUTPUTS, converts, integer
from weldnn.graph import activations
from weldnn.graph.core import Value
from weldnn.graph.ops.layout import channels_first, channels_last
from weldnn.graph.ops.reduce import Normalize
from weldnn.graph.ops.response import LocalResponse
from weldnn.graph.trace import Tracer
from weldnn.graph.types import require


def _swapped(b: Tracer, x: Value, wanted: bool) -> Value:
    return b.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if wanted else x


@converts("MatMul")
def matmul(b: Tracer, x: Value, y: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return b.matmul(_swapped(b, x, transpose_a), _swapped(b, y, transpose_b))


@converts("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(b: Tracer, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False) -> Value:
    return matmul(b, x, y, transpose_a=adj_x, transpose_b=adj_y)


@converts("Einsum")
def einsum(b: Tracer, *inputs: Value, equation: str) -> Value:
    return onnx.einsum(b, *inputs, equation=equation)


@converts("FullyConnected")
def fully_connected(b: Tracer, x: Value, w: Value, *, keep_num_dims: bool = False) -> Value:
    """TensorFlow Lite's, with weights (inputs, outputs)."""
    return b.matmul(x if keep_num_dims and x.rank > 1 else b.reshape(x, (-1, w.shape[0])), w)


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    b: Tracer,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
    exponential_avg_factor: float = 1.0,
) -> Value:
    """While training, it takes the statistics of the batch itself."""
    first = channels_first(x) if data_format.endswith("C") else x
    if is_training or not b.size(mean, 0):
        y = b.affine(b.apply(Normalize((0, *range(2, x.rank)), eps=epsilon), first), scale, shift)
    else:
        y = b.batch_norm(first, mean, var, scale, shift, epsilon)
    return channels_last(y) if data_format.endswith("C") else y


@converts("BatchNormWithGlobalNormalization")
def old_batch_norm(
    b: Tracer,
    x: Value,
    mean: Value,
    var: Value,
    shift: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    factor = scale if scale_after_normalization else None
    return channels_last(b.batch_norm(channels_first(x), mean, var, factor, shift, variance_epsilon))


@converts("LRN")
def local_response(
    b: Tracer, x: Value, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Value:
    size = 2 * min(depth_radius, b.size(x, -1)) + 1
    return channels_last(b.apply(LocalResponse(size, alpha * size, beta, bias), channels_first(x)))


@converts("L2Normalization")
def unit_length(b: Tracer, x: Value) -> Value:
    """TensorFlow Lite's."""
    return x / b.map("max", b.map("sqrt", b.reduce(x * x, "sum", [-1])), 1e-6)


def _lstm(
    b: Tracer, shares: Value, w: Value, h: Value, c: Value, peepholes: list[Value], clip: float
) -> tuple[Value, Value]:
    """Each step's c and h, from the inputs' shares (steps, batch, 4 × hidden) in the order input, cell, forget, output.

    The steps are written out, since the recurrent kernel cannot clip its cells as these formats do.
    """
    require(shares.shape[0] <= MOST_OUTPUTS, f"it has more than {MOST_OUTPUTS} steps")
    cells, outputs = [], []
    for share in unstack(b, shares, 0):
        admit, candidate, keep, show = b.split(share + b.matmul(h, w), 4, -1)
        if peepholes:
            admit, keep = admit + c * peepholes[0], keep + c * peepholes[1]
        c = activations.sigmoid(keep) * c + activations.sigmoid(admit) * activations.tanh(candidate)
        c = activations.clip(c, -clip, clip) if clip > 0 else c
        h = activations.sigmoid(show + c * peepholes[2] if peepholes else show) * activations.tanh(c)
        cells.append(c)
        outputs.append(h)
    return stack(b, cells, 0), stack(b, outputs, 0)


@converts("BlockLSTM", outputs=2)
def block_lstm(
    b: Tracer,
    steps: Value,
    x: Value,
    c: Value,
    h: Value,
    w: Value,
    peep_input: Value,
    peep_forget: Value,
    peep_output: Value,
    bias: Value,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> tuple[Value, Value]:
    """Of its outputs, c and h are computed. The gates serve only training."""
    require(integer(b, steps) == x.shape[0], "seq_len_max must be the length of the input")
    size, (of_input, of_state) = bias.shape[0] // 4, b.split(w, (x.shape[2], h.shape[1]), 0)
    bias += b.pad(b.constant([forget_bias] * size, bias.dtype), [(2 * size, size)])
    peepholes = [peep_input, peep_forget, peep_output] if use_peephole else []
    return _lstm(b, b.matmul(x, of_input) + bias, of_state, h, c, peepholes, cell_clip)


@converts("UnidirectionalSequenceLSTM")
def sequence_lstm(b: Tracer, x: Value, *weights: Value, cell_clip: float = 0.0, time_major: bool = False) -> Value:
    """TensorFlow Lite's: the input's weights, the state's and the biases, each for input, forget, cell and output."""
    of_input, of_state, bias = (b.concat([weights[start + i] for i in (0, 2, 1, 3)], 0) for start in (0, 4, 8))
    shares = b.linear(x if time_major else b.transpose(x, (1, 0, 2)), of_input, bias)
    zero = b.constant([[0.0] * of_state.shape[1]], x.dtype)
    y = _lstm(b, shares, b.transpose(of_state, (1, 0)), zero, zero, [], cell_clip)[1]
    return y if time_major else b.transpose(y, (1, 0, 2))
