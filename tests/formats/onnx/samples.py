"""A node of every operator, to be written in any opset. Its attributes have their defaults where they can."""

import numpy as np
import onnx

from tests.formats.onnx.models import normal, one_node

X, Y = normal(2, 4, 4, 4), normal(2, 4, 4, 4, seed=1)
WHOLE, SMALL = (X * 9).astype(np.int32), (np.abs(Y) * 2 + 1).astype(np.int32)
CHANNELS = np.abs(normal(4, 4)) + 0.5
BYTES, SIGNED = (X * 40 + 128).clip(0, 255).astype(np.uint8), (Y * 20).astype(np.int8)
FILTERS = SIGNED.reshape(4, 4, 4, 2)[:, :, :3]
STEP, MIDDLE = np.float32(0.0231), np.uint8(121)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1]}


def f32(*values):
    return np.array(values, np.float32)


def sample(*inputs, outputs=1, **attributes):
    """An operand that is an attribute in one opset and an input in another is given as an attribute."""
    return inputs, outputs, attributes


def recurrent(gates, outputs, directions=1, **attributes):
    weights = (normal(directions, 4 * gates, 6) / 2, normal(directions, 4 * gates, 4) / 2)
    rest = normal(directions, 8 * gates), np.int32([5, 2, 3]), *normal(outputs - 1, directions, 3, 4)
    return sample(normal(5, 3, 6), *weights, *rest, outputs=outputs, hidden_size=4, **attributes)


_SHARED = {
    "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Expm1 Flatten Floor Gelu GlobalAveragePool GlobalLpPool "
    "GlobalMaxPool HardSigmoid HardSwish Hardmax Identity LeakyRelu LogSoftmax LpNormalization Mish Neg Reciprocal "
    "MeanVarianceNormalization Relu Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign Swish "
    "Tan Tanh ThresholdedRelu Transpose Dropout LogCumSumExp ArgMax ArgMin": sample(X),
    "Acos Asin Atanh": sample(np.tanh(X)),
    "Acosh Log Log1p Sqrt": sample(np.abs(X) + 1),
    "IsInf IsNaN": sample(f32(1, np.inf, -np.inf, np.nan)),
    "Add Div GeGLU Greater GreaterOrEqual Less LessOrEqual MatMul Max Mean Min Mul Sub Sum SwiGLU": sample(X, Y),
    "And Or Xor": sample(X > 0, Y > 0),
    "BitwiseAnd BitwiseOr BitwiseXor Equal Mod": sample(WHOLE, SMALL),
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare": sample(np.abs(X), axes=[1, 3]),
    "AveragePool LpPool MaxPool": sample(X, pads=[1, 0, 1, 1], **WINDOW),
    "BlackmanWindow HammingWindow HannWindow": sample(6),
    "DepthToSpace SpaceToDepth": sample(X, blocksize=2),
    "Scatter ScatterElements": sample(CHANNELS, [[3, 0], [1, 2]], normal(2, 2)),
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": sample(CHANNELS, [0, 3, 2, 2], CHANNELS[0]),
    "LayerNormalization RMSNormalization": sample(X, CHANNELS[0]),
}
SAMPLES = {op_type: node for op_types, node in _SHARED.items() for op_type in op_types.split()} | {
    "AffineGrid": sample(normal(2, 2, 3), [2, 1, 3, 4]),
    "Attention": sample(X, Y, X, CHANNELS),
    "BatchNormalization": sample(X, *CHANNELS),
    "BitShift": sample(np.abs(WHOLE).astype(np.uint32), SMALL.astype(np.uint32), direction="LEFT"),
    "BitwiseNot": sample(WHOLE),
    "Cast": sample(X * 9, to=6),
    "CastLike": sample(X * 9, WHOLE),
    "CausalConvWithState": sample(X[0], normal(4, 1, 3), outputs=2),
    "CenterCropPad": sample(X, [3, 7], axes=[2, 3]),
    "Clip": sample(X, min=-0.5, max=0.7),
    "Col2Im": sample(normal(2, 12, 9), [5, 4], [3, 2], pads=[1, 0, 1, 0], strides=[2, 1]),
    "Compress": sample(X, [True, False, True]),
    "Concat": sample(X, Y, axis=2),
    "ConstantOfShape": sample([2, 3]),
    "Conv": sample(X, normal(4, 4, 3, 2), CHANNELS[0], pads=[1, 0, 1, 1], **WINDOW),
    "ConvInteger": sample(BYTES, BYTES[0, :, :, None, :2], MIDDLE, MIDDLE, pads=[1, 0, 1, 1]),
    "ConvTranspose": sample(X, normal(4, 4, 3, 2), CHANNELS[0], auto_pad="SAME_UPPER", **WINDOW),
    "CumProd": sample(X, 1),
    "CumSum": sample(X, 1),
    "DFT": sample(X[..., :2]),
    "Det": sample(X),
    "DeformConv": sample(X, normal(4, 4, 2, 2), normal(2, 8, 3, 3)),
    "DequantizeLinear": sample(WHOLE.astype(np.int8), np.float32(0.1), np.int8(3)),
    "DynamicQuantizeLinear": sample(X, outputs=3),
    "Einsum": sample(X, Y, equation="abij,abkj->aik"),
    "Expand": sample(CHANNELS, [2, 1, 1]),
    "EyeLike": sample(CHANNELS),
    "GRU": recurrent(3, 2),
    "Gather": sample(X, [[1, 0, 1]]),
    "GatherElements": sample(CHANNELS, [[3, -1], [0, 2]]),
    "GatherND": sample(X, [[1, -2], [0, 1]]),
    "Gemm": sample(X[0, 0], Y[0, 0], CHANNELS),
    "GridSample": sample(X, normal(2, 3, 3, 2)),
    "GroupNormalization": sample(X, *CHANNELS[:2], num_groups=4),
    "GroupedMatMul": sample(X[0, 0], Y[0], [[0], [3], [1], [1]]),
    "InstanceNormalization": sample(X, *CHANNELS[:2]),
    "LRN": sample(X * 30, size=3),
    "LSTM": recurrent(4, 3),
    "MatMulInteger": sample(BYTES, SIGNED, MIDDLE, np.int8(-2)),
    "MaxRoiPool": sample(X, f32([1, 0, 1, 3, 2.5], [0, 1, 1, 1.2, 5]), pooled_shape=[2, 3]),
    "MaxUnpool": sample(X[:1, :1, :2, :2], [[[[0, 2], [4, 8]]]], kernel_shape=[2, 2]),
    "NonMaxSuppression": sample(np.abs(normal(2, 20, 4)), normal(2, 2, 20), [5], f32(0.2), f32(-0.5)),
    "NonZero": sample(X > 1),
    "Not": sample(X > 0),
    "OneHot": sample([[0, 2, 3, 5]], 4, f32(1, 5)),
    "PRelu": sample(X, CHANNELS[0]),
    "Pad": sample(X, pads=[0, 0, 1, 2, 0, 1, 0, -1]),
    "Pow": sample(np.abs(X), Y),
    "QLinearConv": sample(
        *(BYTES, STEP, MIDDLE, FILTERS, CHANNELS[0] / 99, np.int8([0] * 4), STEP * 3, MIDDLE, WHOLE[0, 0, 0] * 9),
        pads=[1, 0, 1, 1],
        **WINDOW,
    ),
    "QLinearMatMul": sample(BYTES, STEP, MIDDLE, SIGNED, STEP, np.int8(0), STEP * 3, MIDDLE),
    "QuantizeLinear": sample(X, np.float32(0.01), np.int8(3)),
    "RNN": recurrent(1, 2),
    "Range": sample(np.float32(1), np.float32(4), np.float32(0.7)),
    "Reshape": sample(X, [0, -1, 2]),
    "Resize": sample(X, roi=f32(), scales=f32(1, 1, 1.5, 0.6)),
    "ReverseSequence": sample(X[0], [4, 1, 2, 3]),
    "RoiAlign": sample(X, f32([0.5, 1, 3, 2.5], [1, 1, 1.2, 1.3]), [1, 0]),
    "RotaryEmbedding": sample(X, normal(2, 4, 2), normal(2, 4, 2, seed=1)),
    "ScatterND": sample(X, [[1, 2], [0, 1]], normal(2, 4, 4)),
    "Slice": sample(X, starts=[1, -3], ends=[9, -1], axes=[1, 3]),
    "Split": sample(X, outputs=2, axis=1, split=[1, 3]),
    "Squeeze": sample(normal(1, 3, 1), axes=[2]),
    "Tile": sample(CHANNELS, [2, 3]),
    "TopK": sample(X, outputs=2, k=2),
    "Trilu": sample(X, 1),
    "Unique": sample(SMALL[0, :, 0, :2], outputs=4),
    "Unsqueeze": sample(X, axes=[0, 3]),
    "Upsample": sample(X, scales=f32(1, 1, 2, 1.5)),
    "Where": sample(X > 0, X, Y),
}


def written(op_type, opset, node=None, **changes):
    """The model and feeds of a sample, with each keyword as this opset has it: an attribute, an input, or neither."""
    inputs, outputs, keywords = node or SAMPLES[op_type]
    schema, keywords = onnx.defs.get_schema(op_type, opset), {"is_test": 1} | keywords | changes
    later = [keywords.get(p.name.lower()) for p in schema.inputs[len(inputs) :]]
    later = [
        np.array(v, np.float32 if isinstance(v, float) else np.int64, ndmin=int(op_type == "TopK"))
        if isinstance(v, int | float | list)
        else v
        for v in later
    ]
    while later and later[-1] is None:
        later.pop()
    model, feeds = one_node(op_type, *inputs, *later, opset=opset, outputs=outputs)
    for name, attribute in schema.attributes.items():
        if (value := keywords.get(name)) is not None:
            kind = int(attribute.type) if isinstance(value, list) else None  # An empty list does not say.
            model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return model, feeds
