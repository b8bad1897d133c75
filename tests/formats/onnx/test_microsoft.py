"""The fused operators of onnxruntime's optimisers, one by one and in the models that it saves."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, parse, run, run_onnxruntime
from tests.formats.onnx.samples import BYTES, CHANNELS, X, Y
from tests.formats.onnx.test_quantized import microsoft, small_network

FILTERS, ROW, TOKENS = normal(4, 4, 1, 1), CHANNELS[0], normal(2, 3, 4)
SEEN = np.int32([[1, 1, 0], [0, 1, 1]])
NODES = {
    "conv, sum, relu": microsoft("FusedConv", X, FILTERS, ROW, Y, activation="Relu"),
    "conv, clip": microsoft("FusedConv", X, FILTERS, activation="Clip", activation_params=[0.0, 2.0], strides=[2, 2]),
    "conv, gate": microsoft("FusedConv", X, FILTERS, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "gemm": microsoft("FusedGemm", X[0, 0], CHANNELS, ROW, transB=1, activation="LeakyRelu", activation_alpha=0.3),
    "matmul": microsoft("FusedMatMul", X, Y, alpha=0.5, transA=1),
    "matmul, rows first": microsoft(
        "FusedMatMul", normal(5, 2, 4), normal(3, 2, 4), transBatchA=1, transBatchB=1, transB=1
    ),
    "pool": microsoft("NhwcMaxPool", BYTES, kernel_shape=[2, 3], pads=[0, 1, 0, 1]),
    "gelu": microsoft("Gelu", X),
    "biased gelu": microsoft("BiasGelu", X, ROW),
    "fast gelu": microsoft("FastGelu", X, ROW),
    "quick gelu": microsoft("QuickGelu", X),
    "layer norm": microsoft("SkipLayerNormalization", X[0], Y[0], *CHANNELS[:3], epsilon=0.1),
    "rms norm": microsoft("SkipSimplifiedLayerNormalization", X[0], Y[0], *CHANNELS[:2], epsilon=0.1),
    "plain rms norm": one_node("SimplifiedLayerNormalization", X, ROW),
    "attention": microsoft("Attention", TOKENS, normal(4, 12), normal(12), num_heads=2),
    "masked attention": microsoft("Attention", TOKENS, normal(4, 12), normal(12), SEEN, num_heads=2, scale=0.3),
    "attention with lengths and a bias": microsoft(
        "Attention",
        TOKENS,
        normal(4, 14),
        normal(14),
        np.int32([2, 3]),
        None,
        normal(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[4, 4, 6],
    ),
    "heads": microsoft(
        "MultiHeadAttention", TOKENS, TOKENS[::-1], TOKENS * 2, normal(12), num_heads=2, unidirectional=1
    ),
    "inverse": microsoft("Inverse", X),
    "grid": microsoft("GridSample", X, normal(2, 3, 3, 2), mode="bilinear"),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_agrees_with_onnxruntime(name):
    agrees(*NODES[name], tolerance=2e-5)


def test_the_sum_before_a_layer_norm_is_its_fourth_output():
    model, feeds = microsoft("SkipLayerNormalization", X[0], Y[0], *CHANNELS[:3], outputs=4)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    agrees(model, feeds)


def test_the_operators_that_onnxruntime_has_only_on_a_gpu_equal_their_parts():
    def theirs(op_type, *inputs, **attributes):
        return run_onnxruntime(*one_node(op_type, *inputs, opset=21, **attributes))[0]

    last, skip = (0, 2, 3, 1), normal(2, 4)
    total = X + (skip + ROW)[..., None, None]
    normed = theirs("GroupNormalization", total, *CHANNELS[1:3], num_groups=2)
    case = microsoft("SkipGroupNorm", X.transpose(last), *CHANNELS[1:3], skip, ROW, groups=2, activation=1, outputs=2)
    assert_close(run(*case), [(normed / (1 + np.exp(-normed))).transpose(last), total.transpose(last)])
    case = microsoft("NhwcConv", X.transpose(last), Y[:, :, :3].transpose(last), ROW[:2], pads=[1, 2, 1, 0])
    assert_close(run(*case), [theirs("Conv", X, Y[:, :, :3], ROW[:2], pads=[1, 2, 1, 0]).transpose(last)])
    assert_close(run(*microsoft("BiasAdd", X[0], ROW, Y[0])), [X[0] + ROW + Y[0]])
    assert_close(
        run(*microsoft("BiasSplitGelu", X[0], ROW)), [(X[0] + ROW)[..., :2] * theirs("Gelu", (X[0] + ROW)[..., 2:])]
    )
    assert_close(run(*microsoft("BiasSoftmax", X, Y[0], axis=3, is_inner_broadcast=0)), [theirs("Softmax", X + Y[0])])


def small_transformer():
    model = parse("""g (float[2,3,4] x) => (float[2,3,3] y)
        <float half = {0.5}, float one = {1}, float root = {1.4142135}> {
        m = MatMul(x, w)  h = Add(m, bias)  d = Div(h, root)  e = Erf(d)  p = Add(e, one)  q = Mul(h, p)
        g = Mul(q, half)  s = Add(g, x)  n = LayerNormalization(s, scale, bias)  gate = Sigmoid(n)  k = Mul(n, gate)
        t = Transpose<perm=[0,2,1]>(k)  scores = MatMul(n, t)  y = Mul(scores, half) }""")
    arrays = {"w": CHANNELS, "bias": ROW, "scale": CHANNELS[1]}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


@pytest.mark.parametrize(("make", "shape"), [(small_network, (1, 4, 8, 8)), (small_transformer, (2, 3, 4))])
def test_a_model_that_the_optimiser_saved(device, tmp_path, make, shape):
    ort, path, feeds = pytest.importorskip("onnxruntime"), tmp_path / "saved.onnx", {"x": normal(*shape)}
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    wanted = ort.InferenceSession(make().SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)
    assert any(node.domain for node in onnx.load(path).graph.node)
    assert_close(run(path, feeds, device), wanted, 2e-5)


def test_a_layout_for_one_cpu_is_refused_with_the_way_out():
    with pytest.raises(weldnn.ModelError, match=r"nchwc.ReorderInput\): .* save it with the level ORT_ENABLE_EXTENDED"):
        weldnn.load(one_node("com.microsoft.nchwc.ReorderInput", X)[0], device="cpu")
