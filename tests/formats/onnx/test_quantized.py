"""Quantised operators, one by one and as onnxruntime's quantiser writes them."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, normal, one_node, parse, run, run_onnxruntime
from tests.formats.onnx.samples import BYTES, CHANNELS, FILTERS, MIDDLE, SIGNED, STEP, WHOLE, X
from tests.formats.onnx.test_trained import steps_of_outputs

UNSIGNED, OTHER = (BYTES, STEP, MIDDLE), (BYTES[::-1, :, :1], STEP * 2, np.uint8(90))
RESULT, BY_CHANNEL = (STEP * 3, np.uint8(100)), (CHANNELS[0] / 99, np.int8([0] * 4))
MATRIX, BIAS = (BYTES[0, 0], STEP, MIDDLE), WHOLE[0, 0, 0] * 99
PACKED = BYTES.reshape(4, 4, 8)[:, :3]
POOL = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}


def microsoft(op_type, *inputs, **attributes):
    return one_node(f"com.microsoft.{op_type}", *inputs, **attributes)


def softmax(opset):
    model, feeds = microsoft("QLinearSoftmax", *UNSIGNED, np.float32(1 / 256), np.uint8(0), axis=2)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return model, feeds


NODES = {
    "conv": one_node("QLinearConv", *UNSIGNED, FILTERS, *BY_CHANNEL, *RESULT, BIAS, pads=[1, 0, 1, 1]),
    "conv, channels last": microsoft("QLinearConv", *UNSIGNED, FILTERS, *BY_CHANNEL, *RESULT, channels_last=1),
    "matmul by column": one_node("QLinearMatMul", *UNSIGNED, SIGNED[0, 0], *BY_CHANNEL, *RESULT),
    "gemm": microsoft("QGemm", *MATRIX, SIGNED[0, 0], *BY_CHANNEL, BIAS, *RESULT, transB=1, alpha=0.5),
    "gemm to float": microsoft("QGemm", *MATRIX, SIGNED[0, 0], STEP, np.int8(3), BIAS, transA=1),
    "add": microsoft("QLinearAdd", *UNSIGNED, *OTHER, *RESULT),
    "mul": microsoft("QLinearMul", *UNSIGNED, *OTHER, *RESULT),
    "sigmoid": microsoft("QLinearSigmoid", *UNSIGNED, np.float32(1 / 256), np.uint8(0)),
    "leaky": microsoft("QLinearLeakyRelu", *UNSIGNED, *RESULT, alpha=0.2),
    "pool": microsoft("QLinearAveragePool", *UNSIGNED, *RESULT, **POOL),
    "pool, channels last": microsoft("QLinearAveragePool", *UNSIGNED, *RESULT, channels_last=1, **POOL),
    "global pool": microsoft("QLinearGlobalAveragePool", *UNSIGNED, STEP / 3, MIDDLE),
    "softmax": softmax(13),
    "old softmax": softmax(11),
    "concat": microsoft("QLinearConcat", *RESULT, *UNSIGNED, *OTHER, axis=2, fed=3),
    "where": microsoft("QLinearWhere", X > 0, *UNSIGNED, *OTHER, *RESULT),
    "to float": microsoft("MatMulIntegerToFloat", BYTES, SIGNED[0, 0], STEP, CHANNELS[0], MIDDLE, None, CHANNELS[1]),
    "dynamic": microsoft("DynamicQuantizeMatMul", X, SIGNED[0, 0], STEP, np.int8(2), CHANNELS[1]),
    "16 bits": microsoft("QuantizeLinear", X, CHANNELS[0] / 30000, np.uint16([30000, 5, 65535, 0]), axis=1),
    "blocks": one_node("DequantizeLinear", SIGNED[0, 0], CHANNELS[:, :2], SIGNED[1, 0, :, :2], opset=21, block_size=3),
    "4-bit blocks": microsoft("MatMulNBits", normal(3, 40), PACKED, CHANNELS[:, :3], K=40, N=4, block_size=16),
    "4-bit blocks with zero points": microsoft(
        "MatMulNBits", normal(3, 48), PACKED, CHANNELS[:, :3], BYTES[0, 0, :, :2], K=48, N=4, block_size=16
    ),
    "attention": microsoft(
        "QAttention", BYTES[0], SIGNED.reshape(4, -1)[:, :12], normal(12), STEP, STEP, None, MIDDLE, num_heads=2
    ),
    "zeros": one_node("DynamicQuantizeLinear", X * 0, outputs=3),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_is_within_one_step_of_onnxruntime(device, name):
    """A step apart only where the value lies on a tie, or in onnxruntime's softmax, which goes by a table."""
    for result, wanted in zip(run(*NODES[name], device), run_onnxruntime(*NODES[name], "DISABLE_ALL"), strict=True):
        if wanted.dtype.kind == "f":
            assert_close([result], [wanted])
        else:
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            apart = np.abs(result.astype(int) - wanted)
            assert apart.max() <= 1
            assert apart.mean() <= 0.05


def test_without_zero_points_the_result_has_its_operands_type():
    case = microsoft("QLinearAdd", SIGNED, STEP, None, SIGNED * 0, STEP, None, STEP)
    assert_close(run(*case), [SIGNED])


def test_integer_products_are_exact_beyond_float32(device):
    rng = np.random.default_rng(0)
    x, w = rng.integers(200, 256, (3, 1024), np.uint8), rng.integers(100, 128, (1024, 5), np.int8)
    x_zero, w_zero = np.uint8([1, 2, 3]), np.int8([-128, -100, 0, 5, -7])
    wanted = (x.astype(np.int32) - x_zero[:, None]) @ (w.astype(np.int32) - w_zero)
    assert wanted.max() > 1 << 25
    assert_close(run(*one_node("MatMulInteger", x, w, x_zero, w_zero), device), [wanted])
    case = one_node("ConvInteger", x[:1, :, None, None], w.T[..., None, None], x_zero[0], w_zero, pads=[0, 1, 0, 0])
    assert_close(run(*case, device), [np.int32([0, 1]) * wanted[:1, :, None, None]])


def test_float8_rounds_to_even_and_saturates(device):
    model = parse(
        """g (float[6] x) => (float[6] y) <float s = {2}, float8e4m3fn z = {0}> {
            q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        opset=21,
    )
    assert run(model, np.float32([0.001, 34, 38, -2.2, 1000, -np.inf]), device)[0].tolist() == [
        0,
        32,
        40,
        -2.25,
        896,
        -896,
    ]


@pytest.mark.parametrize(("kind", "zero"), [(onnx.TensorProto.INT4, -3), (onnx.TensorProto.UINT4, 5)])
def test_weights_of_four_bits(kind, zero):
    steps = np.arange(15).reshape(3, 5) - 3 + zero - 2
    model = parse(
        "g (float[3,5] x) => (float[3,5] y) <float s = {2}> { w = DequantizeLinear(q, s, z)  y = Add(x, w) }", 21
    )
    model.graph.initializer.extend(
        [onnx.helper.make_tensor("q", kind, (3, 5), steps.ravel()), onnx.helper.make_tensor("z", kind, (), [zero])]
    )
    assert run(model, np.zeros((3, 5)))[0].tolist() == ((steps - zero) * 2).tolist()
    model.graph.node[0].op_type, model.graph.node[0].input[0] = "QuantizeLinear", "x"
    with pytest.raises(weldnn.ModelError, match="only DequantizeLinear takes integers of 4 bits"):
        run(model, np.zeros((3, 5)))


def test_a_quantised_lstm_is_the_float_one_of_its_weights():
    w, r, scales = SIGNED.reshape(2, 4, 16), SIGNED.reshape(2, 4, 16)[::-1], np.abs(normal(2, 16)) / 40
    options, zeros = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}, np.zeros((2, 16), np.int8)
    case = microsoft("DynamicQuantizeLSTM", X[0], w, r, *[None] * 5, scales, zeros, scales, zeros, **options)
    floats = [(q * scales[:, None]).transpose(0, 2, 1) for q in (w, r)]
    assert_close(run(*case), run_onnxruntime(*one_node("LSTM", X[0], *floats, **options)))
    assert_close(run(*case), run_onnxruntime(*case), 0.05)


def small_network():
    model = parse("""g (float[1,4,8,8] x) => (float[1,6] y, float[1,6] p) {
        c = Conv<pads=[1,1,1,1]>(x, w, bias)  r = Relu(c)  d = Conv<group=8, pads=[1,1,1,1]>(r, depthwise)
        l = LeakyRelu<alpha=0.1>(d)  s = Sigmoid(d)  m = Mul(l, s)  a = Add(m, r)
        big = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  mean = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)
        both = Concat<axis=1>(big, mean)  up = Resize<mode="linear">(both, "", scales)  padded = Pad(up, pads)
        pooled = GlobalAveragePool(padded)  flat = Flatten(pooled)  h = MatMul(flat, hidden)
        y = Gemm<transB=1>(h, dense, shift)  p = Softmax(y) }""")
    shapes = {
        "w": (8, 4, 3, 3),
        "bias": (8,),
        "depthwise": (8, 1, 3, 3),
        "hidden": (16, 8),
        "dense": (6, 8),
        "shift": (6,),
    }
    arrays = {name: normal(*shape) / 3 for name, shape in shapes.items()}
    arrays |= {"scales": np.float32([1, 1, 2, 2]), "pads": np.int64([0, 0, 1, 1] * 2)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


@pytest.mark.parametrize("form", ["QOperator QUInt8", "QOperator QInt8", "QDQ QInt8", "QDQ QUInt16", "dynamic QUInt8"])
def test_what_onnxruntimes_quantiser_writes(device, tmp_path, form):
    tools = pytest.importorskip("onnxruntime.quantization")
    (form, kind), feeds, path = form.split(), {"x": normal(1, 4, 8, 8)}, tmp_path / "quantised.onnx"

    class Pictures(list, tools.CalibrationDataReader):
        def get_next(self):
            return self.pop() if self else None

    if form == "dynamic":
        tools.quantize_dynamic(small_network(), path, weight_type=tools.QuantType[kind])
    else:
        options = {"quant_format": tools.QuantFormat[form], "activation_type": tools.QuantType[kind]}
        options |= {"per_channel": True, "reduce_range": True}  # Without VNNI, onnxruntime saturates on full weights.
        tools.quantize_static(small_network(), path, Pictures([feeds]), **options)
    results, expected = run(path, feeds, device), run_onnxruntime(path, feeds, "DISABLE_ALL")
    gives_bytes = form != "dynamic" and kind != "QUInt16"
    steps = steps_of_outputs(onnx.load(path)) if gives_bytes else [np.abs(y).max() / 255 for y in expected]
    for result, wanted, step in zip(results, expected, steps, strict=True):  # Averages of four have exact ties.
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1.01 * step, strict=True)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (one_node("MatMulInteger", X, SIGNED), "it takes int8 or uint8, not float32"),
        (one_node("DequantizeLinear", BYTES, STEP, np.int8(0)), "the tensor is uint8, and its zero point is not"),
        (one_node("DequantizeLinear", BYTES, CHANNELS[0, :3]), r"a term of shape \(3,\) does not suit axis 1"),
        (microsoft("QLinearConcat", *RESULT, BYTES, STEP, axis=1), "each part takes a scale and a zero point"),
    ],
)
def test_terms_that_do_not_suit_are_refused(case, cause):
    with pytest.raises(weldnn.ModelError, match=f"node 'y0'.*{cause}"):
        weldnn.load(case[0], device="cpu")
