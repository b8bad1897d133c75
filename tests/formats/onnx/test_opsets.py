"""Each operator means what its own opset says, at odd values too, or is refused."""

import re
from collections import defaultdict

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, one_node, run, run_onnxruntime
from tests.formats.onnx.samples import CHANNELS, SAMPLES, X, f32, recurrent, sample, written
from weldnn.formats.onnx.control import READERS
from weldnn.formats.onnx.ops.defined import DEFINED
from weldnn.formats.onnx.table import CONVERTERS, NEWEST_OPSET, find

# The newest version of each operator whose text has been compared with its converter.
COMPARED = {
    1: "Not",
    7: "And Or Xor",
    9: "Shrink",
    10: "ConvInteger MatMulInteger QLinearConv Upsample",
    11: "DynamicQuantizeLinear NonMaxSuppression Scatter ConcatFromSequence SequenceAt SequenceConstruct "
    "SequenceEmpty SequenceErase SequenceInsert SequenceLength",
    13: "Abs ArgMax ArgMin Ceil Clip Concat Erf Exp Expand Floor Gather GatherElements Greater Hardmax LRN Less Log "
    "LogSoftmax MatMul Max Mean Min Neg NonZero Reciprocal ReduceSum Sigmoid Sign Slice Softmax "
    "SoftmaxCrossEntropyLoss Sqrt Sum Tanh Tile",
    14: "Add CumSum Div Mul Relu Sub Trilu",
    15: "BatchNormalization Pow",
    16: "GreaterOrEqual LeakyRelu LessOrEqual PRelu Where",
    17: "SequenceMap BlackmanWindow HannWindow LayerNormalization",
    18: "Col2Im BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad ReduceL1 ReduceL2 ReduceMean ReduceProd "
    "ReduceSumSquare Split",
    19: "Equal Resize",
    20: "DFT AffineGrid Gelu IsInf IsNaN ReduceMax ReduceMin",
    21: "GroupNormalization QLinearMatMul",
    22: "Det MaxRoiPool Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cos Cosh DeformConv "
    "Dropout Elu EyeLike GRU Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike "
    "GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish InstanceNormalization LSTM "
    "LpNormalization LpPool MaxPool MaxUnpool Mish NegativeLogLikelihoodLoss RNN RoiAlign Round Selu Sin Sinh "
    "Softplus Softsign Tan ThresholdedRelu",
    23: "RMSNormalization RotaryEmbedding",
    24: "SplitToSequence Swish TopK",
    25: "Attention CastLike Constant ConstantOfShape Flatten Identity If Pad Reshape Shape Size Squeeze Transpose "
    "Unsqueeze Loop Scan",
    26: "CumProd",
    27: "Range",
    28: "BitShift Cast Celu Compress DepthToSpace DequantizeLinear Einsum Mod OneHot QuantizeLinear ReduceLogSum "
    "ReduceLogSumExp ReverseSequence SpaceToDepth SwiGLU Optional "
    "OptionalGetElement OptionalHasElement Unique",
    29: "CausalConvWithState Expm1 GatherND GeGLU Gemm GroupedMatMul HammingWindow Log1p MeanVarianceNormalization "
    "LogCumSumExp ScatterElements ScatterND",
}
SCHEMAS = defaultdict(dict)
for _schema in onnx.defs.get_all_schemas_with_history():
    if not _schema.domain and _schema.since_version <= NEWEST_OPSET:
        SCHEMAS[_schema.name][_schema.since_version] = _schema


def test_every_version_of_every_operator_has_been_compared_with_its_converter():
    compared = {op_type: opset for opset, op_types in COMPARED.items() for op_type in op_types.split()}
    standard = CONVERTERS.keys() & (SCHEMAS.keys() | compared.keys())
    assert set(compared) == {*standard, *READERS, "Constant"}
    elsewhere = "(?<!Reverse)Sequence|Optional|Random|Bernoulli|Multinomial"
    assert set(SAMPLES) == {op_type for op_type in standard if not re.search(elsewhere, op_type)}
    unread = [f"{op_type} {v}" for op_type, newest in compared.items() for v in SCHEMAS[op_type] if v > newest]
    assert not unread, "read what these versions change, and enter them in COMPARED"


def test_defaults_are_those_of_each_version():
    stated = {}
    for op_type in set(CONVERTERS) - set(DEFINED):
        for opset, schema in SCHEMAS[op_type].items():
            for name, parameter in find(op_type, opset).attributes.items():
                if name in schema.attributes and schema.attributes[name].default_value.type:
                    theirs = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
                    ours = parameter.default.encode() if isinstance(parameter.default, str) else parameter.default
                    ours = onnx.helper.np_dtype_to_tensor_dtype(ours) if isinstance(ours, np.dtype) else ours or 0
                    if not np.array_equal(np.float32(ours) if isinstance(ours, float) else ours, theirs):
                        stated[op_type, opset, name] = theirs
    assert stated == {  # The converters come to the same by other words.
        ("GRU", 1, "direction"): b"foward",
        ("GridSample", 16, "mode"): b"bilinear",
        **{("RNN", opset, "activations"): [b"Tanh", b"Tanh"] for opset in SCHEMAS["RNN"]},
        **{("RoiAlign", v, "coordinate_transformation_mode"): b"half_pixel" for v in SCHEMAS["RoiAlign"] if v >= 16},
    }


def onnxruntime_result(model, feeds):
    """None if it has no kernel for this version, or refuses the node."""
    errors = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    try:
        return run_onnxruntime(model, feeds)
    except (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException):
        return None


@pytest.mark.parametrize("op_type", sorted(SAMPLES))
def test_each_version_agrees_with_onnxruntime(op_type):
    """It starts at opset 7. Versions that it lacks are left to ONNX's own node cases."""
    cases = [written(op_type, opset) for opset in {max(version, 7) for version in SCHEMAS[op_type]}]
    answered = [(case, wanted) for case in cases if (wanted := onnxruntime_result(*case)) is not None]
    if not answered:
        pytest.skip("this onnxruntime does not have the operator")
    for case, wanted in answered:
        assert_close(run(*case), wanted, 2e-5)


def test_versions_before_opset_7_agree_with_onnxruntime_in_opset_7():
    """`test_legacy.py` has those that are written in another way."""
    for op_type in set(SAMPLES) - {"PRelu", "Selu"}:
        for opset in (version for version in SCHEMAS[op_type] if version < 7):
            if (op_type, opset) not in {("Pad", 1), ("Split", 1), ("Upsample", 1)}:
                assert_close(run(*written(op_type, opset)), run_onnxruntime(*written(op_type, 7)), 2e-5)


@pytest.mark.parametrize("op_type", sorted(SAMPLES))
def test_a_zero_or_negative_attribute_is_refused_or_agrees_with_onnxruntime(op_type):
    odd = {"INT": [0, -1], "FLOAT": [0.0, -1.5], "INTS": [[]], "FLOATS": [[]], "STRING": [""]}
    odd["INTS"] += [[0, 0], [-1, 1]]
    for opset in {max(version, 7) for version in SCHEMAS[op_type]}:
        for name, attribute in onnx.defs.get_schema(op_type, opset).attributes.items():
            for value in odd.get(attribute.type.name, []) if name != "sorted" else []:  # Unsorted is any order.
                case = written(op_type, opset, **{name: value})
                try:
                    results = run(*case)
                except weldnn.ModelError:
                    continue
                if (wanted := onnxruntime_result(*case)) is not None:
                    assert_close(results, wanted, 2e-5)


@pytest.mark.parametrize("opset", [1, 6])
@pytest.mark.parametrize("shape", [(4,), (4, 1, 1), (1, 4, 1, 1), (1,)])
def test_old_prelu_goes_by_channel(device, opset, shape):
    slope = CHANNELS[0, : np.prod(shape)].reshape(shape)
    wanted = np.where(X < 0, X * slope.reshape(-1, 1, 1), X)
    assert_close(run(*one_node("PRelu", X, slope, opset=opset), device), [wanted])


@pytest.mark.parametrize(("opset", "row"), [(9, [1, 1, 1]), (11, [1, 1, 5])])
def test_one_hot_counts_from_the_end_since_opset_11(device, opset, row):
    assert_close(run(*one_node("OneHot", [-1, 0], 3, f32(1, 5), opset=opset), device), [f32(row, [5, 1, 1])])


def test_the_first_selu_has_rounded_defaults():
    wanted = run_onnxruntime(*written("Selu", 7, alpha=1.6732, gamma=1.0507))
    assert_close(run(*written("Selu", 1)), wanted, 1e-6)


@pytest.mark.parametrize("opsets", [(11, 13), (13, 11)])
def test_the_highest_of_two_opsets_counts(opsets):
    model, feeds = written("Softmax", opsets[0], axis=1)
    model.opset_import.add(domain="ai.onnx", version=opsets[1])
    assert_close(run(model, feeds), run_onnxruntime(*written("Softmax", 13, axis=1)))


def with_lengths(op_type, gates, outputs, lengths):
    inputs, _, attributes = recurrent(gates, outputs, 2, direction="bidirectional")
    return written(op_type, 14, sample(*inputs[:4], np.int32(lengths), *inputs[5:], outputs=outputs, **attributes))


ODD = {
    "clip's old defaults": one_node("Clip", f32(np.inf, -np.inf, 1), opset=10),
    "clip with crossed bounds": written("Clip", 13, min=1.0, max=-1.0),
    "steep leak": written("LeakyRelu", 16, alpha=2.5),
    "negative leak": written("LeakyRelu", 16, alpha=-1.0),
    "falling hard sigmoid": written("HardSigmoid", 22, alpha=-1.0, beta=0.0),
    "product times 0": written("Gemm", 13, alpha=0.0),
    "power of 0": one_node("Pow", f32(-2, 0, 3), f32(0)),
    "clip at 0": one_node("Clip", X, opset=10, max=0.0),
    "slice backwards to the largest int64": one_node("Slice", X, [2], [2**63 - 1], [1], [-1]),
    "slice backwards to the largest int32": one_node("Slice", X, [2], [2**31 - 1], [1], [-2]),
    "squeeze no axes": written("Squeeze", 13, axes=[]),
    "reduce no axes": written("ReduceL2", 18, axes=[], noop_with_empty_axes=1),
    "top 0": written("TopK", 11, k=0),
    "split off nothing": written("Split", 13, split=[0, 4]),
    "transpose if not 0": written("Gemm", 13, transA=2, transB=-1),
    "reset late if not 0": written("GRU", 14, linear_before_reset=2),
    "empty sequence in RNN": with_lengths("RNN", 1, 2, [5, 0, 3]),
    "empty sequence in GRU": with_lengths("GRU", 3, 2, [5, 0, 3]),
    "empty sequence in LSTM": with_lengths("LSTM", 4, 3, [5, 0, 3]),
}


@pytest.mark.parametrize("name", ODD)
def test_odd_value(device, name):
    agrees(*ODD[name], device)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        *((written(op, 14, clip=c), "clip must be positive") for op in ("RNN", "GRU", "LSTM") for c in (0.0, -1.0)),
        *((with_lengths("GRU", 3, 2, [5, n, 3]), "sequence_lens must be from 0 to 5") for n in (-1, 6)),
        (one_node("PRelu", X[:, :3], CHANNELS[0], opset=6), r"shape \(4,\) does not match .* at axis 1"),
        (one_node("Add", X, CHANNELS[0], opset=7, broadcast=1, axis=1), "attribute 'axis' is not supported"),
        (one_node("PRelu", X, CHANNELS[:, :1], opset=6), r"slopes of shape \(4, 1\) have no clear axes"),
        *(
            (written(op, 6, is_test=v), "set is_test to 1")
            for op in ("BatchNormalization", "Dropout")
            for v in (0, None)
        ),
        (written("LSTM", 14, hidden_size=0), "hidden_size is 0, and R has 4 columns"),
        (written("Celu", 12, alpha=0.0), "alpha must not be 0"),
        (written("ConvTranspose", 11, pads=[1, 0, 1, 0]), "either auto_pad or pads"),
        (written("ConvTranspose", 11, output_padding=[-1, 0]), "output_padding must not be negative"),
        (written("ReduceSum", 13, keepdims=2), "attribute 'keepdims': 2 is not supported, only 0, 1"),
        (written("HannWindow", 17, periodic=2), "attribute 'periodic': 2 is not supported, only 0, 1"),
        (written("Attention", 23, softcap=-1.0), "must not be negative"),
        (written("Split", 18, num_outputs=2), "either split or num_outputs"),
        (written("QuantizeLinear", 21, output_dtype=2), "the zero point is int8, not uint8"),
    ],
)
def test_what_has_no_one_meaning_is_refused(case, cause):
    with pytest.raises(weldnn.ModelError, match=f"node 'y0'.*{cause}"):
        weldnn.load(case[0], device="cpu")
