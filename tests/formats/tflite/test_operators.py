"""What `../tensorflow/recorded.npz` does not hold. LiteRT checks the values where it is installed."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import weldnn
from tests.formats.tflite.files import Draft, Table, ints

CASES = {}


def case(function):
    return CASES.setdefault(function.__name__, function)


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def dense(draft, x, weights):
    options = Table("FullyConnectedOptions", fused_activation_function=2)
    return draft.file(
        draft.step("FULLY_CONNECTED", [draft.input(x.shape), weights, -1], [draft.tensor((2, 4))], options)
    )


@case
def weights_that_are_sparse_in_blocks():
    def level(size=None, segments=None, indices=None):
        if size:
            return Table("DimensionMetadata", dense_size=size)
        return Table(
            "DimensionMetadata",
            format=1,
            array_segments_type=3,
            array_segments=Table("Uint8Vector", values=np.uint8(segments)),
            array_indices_type=2,
            array_indices=Table("Uint16Vector", values=np.uint16(indices)),
        )

    draft, x, blocks, w = Draft(), normal(2, 6), normal(3, 2, 3) / 2, np.zeros((4, 6), np.float32)
    w[:2, 3:], w[2:, :3], w[2:, 3:] = blocks
    levels = [level(2), level(None, [0, 1, 3], [1, 0, 1]), level(2), level(3)]
    sparsity = Table("SparsityParameters", traversal_order=ints(range(4)), block_map=ints([0, 1]), dim_metadata=levels)
    weights = draft.step("DENSIFY", [draft.tensor(w.shape, data=blocks, sparsity=sparsity)], [draft.tensor(w.shape)])
    return dense(draft, x, weights), [x], [(x @ w.T).clip(-1, 1)]


@case
def weights_of_four_bits():
    draft, x, w = Draft(), normal(2, 6), np.arange(24).reshape(4, 6) % 16 - 8
    packed = (w.ravel()[::2] & 15 | (w.ravel()[1::2] & 15) << 4).astype(np.uint8)
    stored = draft.tensor(w.shape, "int4", data=packed, scale=0.05)
    weights = draft.step("DEQUANTIZE", [stored], [draft.tensor(w.shape)])
    return dense(draft, x, weights), [x], [(x @ w.T * 0.05).clip(-1, 1)]


@case
def scales_that_differ_across_a_concatenation():
    draft, x = Draft(), np.uint8([[10, 130, 250]])
    fine, coarse = draft.input(x.shape, "uint8", scale=0.5, zero=128), draft.constant(x, scale=1.0, zero=100)
    joined = draft.tensor((1, 6), "uint8", scale=1.0, zero=100)
    draft.step("CONCATENATION", [fine, coarse], [joined], Table("ConcatenationOptions", axis=-1))
    return draft.file(joined), [x], [np.uint8([[41, 101, 161, 10, 130, 250]])]


@case
def padding_with_the_zero_point():
    draft, x = Draft(), np.int8([[1, 2]])
    inputs = [draft.input(x.shape, "int8", scale=0.3, zero=-7), draft.constant(ints([[0, 0], [1, 0]]))]
    return (
        draft.file(draft.step("PAD", inputs, [draft.tensor((1, 3), "int8", scale=0.3, zero=-7)])),
        [x],
        [np.int8([[-7, 1, 2]])],
    )


@case
def a_mean_of_integers_rounds_ties_away_from_zero():
    draft, x = Draft(), np.int8([2, 3, -2, -3, 7, 8]).reshape(1, 1, 6, 1)
    options = Table("Pool2DOptions", padding=1, stride_w=2, stride_h=1, filter_width=2, filter_height=1)
    tensors = draft.input(x.shape, "int8", scale=0.3, zero=5), draft.tensor((1, 1, 3, 1), "int8", scale=0.3, zero=5)
    y = draft.step("AVERAGE_POOL_2D", tensors[:1], tensors[1:], options)
    return draft.file(y), [x], [np.int8([3, -3, 8]).reshape(1, 1, 3, 1)]


@case
def l2_pooling_and_a_softmax_with_beta():
    draft, x = Draft(), normal(1, 2, 2, 3)
    options = Table("Pool2DOptions", padding=1, stride_w=2, stride_h=2, filter_width=2, filter_height=2)
    y = draft.step("L2_POOL_2D", [draft.input(x.shape)], [draft.tensor((1, 1, 1, 3))], options)
    y = draft.step("RESHAPE", [y], [draft.tensor((1, 3))], Table("ReshapeOptions", new_shape=ints([1, -1])))
    powers = np.exp(3 * np.sqrt((x * x).mean((1, 2))))
    y = draft.step("SOFTMAX", [y], [draft.tensor((1, 3))], Table("SoftmaxOptions", beta=3.0))
    return draft.file(y), [x], [powers / powers.sum()]


@case
def mediapipes_pooling_unpooling_and_transposed_convolution():
    draft, x, w, bias = Draft(), normal(1, 4, 6, 2), normal(3, 2, 2, 2), normal(3)
    window = struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    pooled, places = draft.tensor((1, 2, 3, 2)), draft.tensor((1, 2, 3, 2))
    draft.step("MaxPoolingWithArgmax2D", [draft.input(x.shape)], [pooled, places], custom=window)
    unpooled = draft.step("MaxUnpooling2D", [pooled, places], [draft.tensor(x.shape)], custom=window)
    inputs = [unpooled, draft.constant(w), draft.constant(bias)]
    y = draft.step("Convolution2DTransposeBias", inputs, [draft.tensor((1, 8, 12, 3))], custom=window[:12])
    kept = x * (x == x.reshape(1, 2, 2, 3, 2, 2).max((2, 4)).repeat(2, 1).repeat(2, 2))
    return draft.file(y), [x], [np.einsum("nhwc,kijc->nhiwjk", kept, w).reshape(1, 8, 12, 3) + bias]


@case
def an_lstm_that_clips_its_cells():
    draft, x, w, r, bias = Draft(), normal(1, 4, 3), normal(4, 2, 3), normal(4, 2, 2, 1)[..., 0], normal(4, 2)
    weights, states = [*map(draft.constant, [*w, *r])], [draft.tensor((1, 2), is_variable=True) for _ in "hc"]
    inputs = [draft.input(x.shape), *weights, -1, -1, -1, *map(draft.constant, bias), -1, -1, *states]
    options = Table("UnidirectionalSequenceLSTMOptions", fused_activation_function=4, cell_clip=0.2)
    y = draft.step("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [draft.tensor((1, 4, 2))], options)
    h, c, expected = np.zeros(2), np.zeros(2), []
    for step in x[0]:
        sums = w @ step + r @ h + bias
        admit, keep, _, show = 1 / (1 + np.exp(-sums))
        c = (keep * c + admit * np.tanh(sums[2])).clip(-0.2, 0.2)
        expected.append(h := show * np.tanh(c))
    return draft.file(y), [x], [np.float32([expected])]


ANCHORS = np.float32([[0.3, 0.3, 0.2, 0.4], [0.31, 0.3, 0.2, 0.4], [0.7, 0.6, 0.4, 0.2], [0.1, 0.9, 0.1, 0.1]])
OFFSETS = np.float32([[[0, 0, 0, 0], [0, 0, 0, 0], [2.5, -4, 5 * np.log(0.5), 0], [0, 0, 0, 0]]])
BOXES = np.float32([[0.2, 0.1, 0.4, 0.5], [0.21, 0.1, 0.41, 0.5], [0.7, 0.4, 0.9, 0.6], [0, 0, 0, 0]])
SCORES = np.float32([[[0.99, 0.9, 0.1], [0, 0.6, 0.8], [0, 0.2, 0.5], [0.9, 0.4, 0.3]]])


def detector(**options):
    """The first two anchors overlap. The third's best score is just the threshold, and the fourth's is below it."""
    draft = Draft()
    inputs = [draft.input(OFFSETS.shape, name="offsets"), draft.input(SCORES.shape, name="scores")]
    options |= {"num_classes": 2, "max_detections": 4, "nms_score_threshold": 0.5, "nms_iou_threshold": 0.6}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "max_classes_per_detection": 1}
    outputs = [draft.tensor((), name=name) for name in ("boxes", "classes", "best", "count")]
    custom = bytes(flexbuffers.Dumps(options))
    draft.step("TFLite_Detection_PostProcess", [*inputs, draft.constant(ANCHORS)], outputs, custom=custom)
    return draft.file(*outputs)


@case
def detections_of_each_boxs_best_class():
    lists = BOXES[None, [0, 2, 3, 3]], [[0, 1, 0, 0]], [[0.9, 0.5, 0, 0]], [2]
    return detector(), [OFFSETS, SCORES], list(map(np.float32, lists))


@case
def detections_of_every_class():
    lists = BOXES[None], [[0, 1, 1, 0]], [[0.9, 0.8, 0.5, 0]], [3]
    return detector(use_regular_nms=True), [OFFSETS, SCORES], list(map(np.float32, lists))


@pytest.mark.parametrize("name", CASES)
def test_an_operator(name):
    check(name, "cpu")


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("mediapipe", "detections_of_every"))])
def test_a_custom_operator_in_kernels(name, kernel_device):
    check(name, kernel_device)


def check(name, device):
    model, inputs, expected = CASES[name]()
    with weldnn.load(model, device=device) as net:
        results = net.run(dict(zip((spec.name for spec in net.inputs), inputs, strict=True)))
    for result, right in zip(results.values(), expected, strict=True):
        assert result.dtype == (np.float32 if right.dtype.kind == "f" else right.dtype)
        np.testing.assert_allclose(result, right, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_litert_agrees_with_the_expected_values(name):
    litert = pytest.importorskip("ai_edge_litert.interpreter", reason="LiteRT is a reference, and is not installed")
    model, inputs, expected = CASES[name]()
    interpreter = litert.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    for port, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], x)
    interpreter.invoke()
    used = int(expected[3][0]) if name.startswith("detections") else None  # It leaves the other rows as they were.
    for port, right in zip(interpreter.get_output_details(), expected, strict=True):
        result = interpreter.get_tensor(port["index"])
        np.testing.assert_allclose(*(y[:, :used] if y.ndim > 1 else y for y in (result, right)), atol=1e-5)
