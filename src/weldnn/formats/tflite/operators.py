"""TensorFlow Lite's operators in terms of TensorFlow's."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from flatbuffers import flexbuffers

from weldnn.formats.tflite.file import Step
from weldnn.graph.core import Value
from weldnn.graph.types import FLOAT32, Unsupported, require

if TYPE_CHECKING:
    from weldnn.formats.tflite.network import Reader

Translator = Callable[["Reader", Step], Value | Sequence[Value]]
T = TypeVar("T", bound=Translator)
TRANSLATORS: dict[str, Translator] = {}
"""Each gives a step's results as real numbers, which the reader then quantises. See also `Reader.sums_integers`."""


def _table(entries: str) -> dict[str, str]:
    """An entry is `NAME=Operator`, or a name that is the operator's in capitals."""
    pairs = (entry.partition("=") for entry in entries.split())
    return {name: other or name.title().replace("_", "") for name, _, other in pairs}


MOVING = _table(
    "BROADCAST_TO CONCATENATION=ConcatV2 DEPTH_TO_SPACE EXPAND_DIMS GATHER=GatherV2 GATHER_ND MIRROR_PAD PACK RESHAPE "
    "RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK "
    "BATCH_TO_SPACE_ND=BatchToSpaceND"
)
"""These only move elements, so between equal scales they take the integers as they are."""
_COMPUTING = _table(
    "ABS ADD ADD_N ARG_MAX ARG_MIN ATAN2 BATCH_MATMUL=BatchMatMul BITWISE_XOR BROADCAST_ARGS CEIL COS CUMSUM DIV ELU "
    "EQUAL EXP FAKE_QUANT=FakeQuantWithMinMaxArgs FILL FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH "
    "L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION=LRN LOG LOG_SOFTMAX LOGICAL_AND "
    "LOGICAL_NOT LOGICAL_OR LOGISTIC=Sigmoid MAXIMUM MEAN MINIMUM MUL NEG NOT_EQUAL ONE_HOT PAD PADV2=PadV2 POW PRELU "
    "RANGE RANK REDUCE_ALL=All REDUCE_ANY=Any REDUCE_MAX=Max REDUCE_MIN=Min REDUCE_PROD=Prod RELU RELU6 "
    "RESIZE_BILINEAR ROUND RSQRT SCATTER_ND SELECT SELECT_V2 SHAPE SIGN SIN SOFTMAX SPACE_TO_BATCH_ND=SpaceToBatchND "
    "SQRT SQUARE SQUARED_DIFFERENCE SUB SUM TANH TOPK_V2=TopKV2 WHERE ZEROS_LIKE NON_MAX_SUPPRESSION_V4 "
    "NON_MAX_SUPPRESSION_V5"
)
_RENAMED = {"radius": "depth_radius"}
_HINTS = {"pot_scale_int16", "asymmetric_quantize_inputs", "values_count", "num", "num_splits", "out_type"}
_HINTS |= {"output_type", "fused_activation_function"}
"""Options that change no result, or that the output tensors say too, or that the reader takes."""


def _translates(*types: str) -> Callable[[T], T]:
    def enter(function: T) -> T:
        TRANSLATORS.update(dict.fromkeys(types, function))
        return function

    return enter


@_translates(*MOVING, *_COMPUTING)
def same_operator(r: Reader, step: Step) -> Sequence[Value]:
    read = r.stored if r.keeps_scale(step) else r.real
    inputs = [None if index < 0 else read(index) for index in step.inputs]
    attributes = {_RENAMED.get(key, key): value for key, value in step.options.items() if key not in _HINTS}
    if step.type in ("CONCATENATION", "GATHER"):
        inputs.append(r.constant(attributes.pop("axis", 0)))
    elif step.type == "RESHAPE":
        shape = attributes.pop("new_shape", ())
        if len(inputs) < 2 or inputs[1] is None or len(r.tensors[step.inputs[1]].shape) != 1:
            inputs[1:] = [r.constant(() if shape == (0,) else shape, np.int32)]  # Old files spell a scalar's so.
    elif step.type == "MIRROR_PAD":
        attributes["mode"] = "SYMMETRIC" if attributes.get("mode") else "REFLECT"
    elif step.type.startswith("NON_MAX"):
        attributes["pad_to_max_output_size"] = True
    return r.operator((MOVING | _COMPUTING)[step.type], inputs, attributes, len(step.outputs))


def _input(step: Step, position: int) -> int:
    require(position < len(step.inputs) and step.inputs[position] >= 0, f"its input {position} is missing")
    return step.inputs[position]


def _x(r: Reader, step: Step) -> Value:
    return r.real(_input(step, 0))


_translates("DEQUANTIZE", "QUANTIZE")(lambda r, step: r.cast(_x(r, step), FLOAT32))
_translates("DENSIFY", "CAST")(lambda r, step: r.stored(_input(step, 0)))
_translates("RELU_0_TO_1")(lambda r, step: r.activation(_x(r, step), "clip", ceiling=1.0))
_translates("RELU_N1_TO_1")(lambda r, step: r.activation(_x(r, step), "clip", floor=-1.0, ceiling=1.0))
_translates("EMBEDDING_LOOKUP")(lambda r, step: r.operator("Gather", [r.real(_input(step, 1)), _x(r, step)]))


def _window(options: dict[str, Any], axes: str = "hw") -> dict[str, Any]:
    require(options.get("padding") in (0, 1), "it states no padding")
    strides = (1, *(options.get(f"stride_{axis}", 0) for axis in axes), 1)
    return {"padding": "VALID" if options["padding"] else "SAME", "strides": strides}


def _pooling(options: dict[str, Any]) -> dict[str, Any]:
    return _window(options) | {"ksize": (1, options.get("filter_height", 0), options.get("filter_width", 0), 1)}


def _filtering(options: dict[str, Any], axes: str = "hw") -> dict[str, Any]:
    dilations = (1, *(options.get(f"dilation_{axis}_factor", 1) for axis in axes), 1)
    return _window(options, axes) | {"dilations": dilations, "filter_format": "OIHW"}


def _biased(r: Reader, step: Step, y: Value, x: int, w: int, position: int) -> Value:
    """A bias of integers counts in the product of the operands' scales, whatever scale it states.

    A product that sums integers gives steps of its output's scale.
    """
    index, (of_x, of_w) = (*step.inputs[position:], -1)[0], (r.tensors[operand].scale for operand in (x, w))
    bias = None if index < 0 else r.reshape(r.stored(index), [-1])
    if not r.sums_integers(step) and not (bias and r.tensors[index].type.startswith("int")):
        return r.affine(y, None, bias, -1)
    require(len(of_x) == 1 <= len(of_w), "its bias is quantised, and its operands are not")
    whole = r.cast(bias, FLOAT32) if bias else r.constant(0.0)
    with np.errstate(all="ignore"):
        if r.sums_integers(step):  # As a difference, which keeps the scale from being folded into the weights.
            return (y - -whole) * (of_x * of_w / r.tensors[step.outputs[0]].scale)
        return r.affine(y, None, whole * (of_x * of_w), -1)


def _operands(r: Reader, step: Step, order: tuple[int, ...]) -> list[Value]:
    in_steps = r.sums_integers(step)
    return [r.real(_input(step, 0), None, in_steps), r.real(_input(step, 1), order, in_steps)]


_FILTERS = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "CONV_3D": (4, 3, 0, 1, 2)}
"""The order of axes that makes a convolution's weights the graph's."""


@_translates(*_FILTERS)
def conv(r: Reader, step: Step) -> Value:
    x, w, order = _input(step, 0), _input(step, 1), _FILTERS[step.type]
    op_type, axes = ("Conv3D", "dhw") if len(order) == 5 else ("Conv2D", "hw")
    (y,) = r.operator(op_type, _operands(r, step, order), _filtering(step.options, axes))
    return _biased(r, step, y, x, w, 2)


@_translates("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def conv_transpose(r: Reader, step: Step) -> Value:
    shape, w, x = (_input(step, position) for position in range(3))
    order, axes = ((3, 0, 1, 2), "hw") if step.type == "TRANSPOSE_CONV" else ((4, 3, 0, 1, 2), "dhw")
    inputs = [r.stored(shape), r.real(w, order), r.real(x)]
    return _biased(r, step, r.operator("Conv2DBackpropInput", inputs, _filtering(step.options, axes))[0], x, w, 3)


@_translates("FULLY_CONNECTED")
def fully_connected(r: Reader, step: Step) -> Value:
    require(not step.options.get("weights_format"), "shuffled weights are not supported")
    x, w, keeps = _input(step, 0), _input(step, 1), step.options.get("keep_num_dims", False)
    (y,) = r.operator("FullyConnected", _operands(r, step, (1, 0)), {"keep_num_dims": keeps})
    return _biased(r, step, y, x, w, 2)


_translates("MAX_POOL_2D")(lambda r, step: r.operator("MaxPool", [_x(r, step)], _pooling(step.options)))


@_translates("AVERAGE_POOL_2D")
def average_pool(r: Reader, step: Step) -> Value:
    """A mean of integers is often a tie, which LiteRT rounds away from 0. A nudge too small to do more does so here."""
    attributes, tensor = _pooling(step.options), r.tensors[step.outputs[0]]
    (y,) = r.operator("AvgPool", [_x(r, step)], attributes)
    if not r.keeps_scale(step, [step.type]):
        return y
    scale, zero = float(tensor.scale[0]), int(tensor.zero[:1].sum())
    nudge = scale / (4 * max(math.prod(attributes["ksize"]), 1))
    return y + nudge if tensor.type == "uint8" else r.map("where", y < -zero * scale, y - nudge, y + nudge)


@_translates("L2_POOL_2D")
def l2_pool(r: Reader, step: Step) -> Value:
    return r.map("sqrt", *r.operator("AvgPool", [_x(r, step) * _x(r, step)], _pooling(step.options)))


@_translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(r: Reader, step: Step) -> Sequence[Value]:
    extras = [index for position, index in enumerate(step.inputs) if position in (9, 10, 11, 16, 17) or position > 19]
    is_plain = step.options.get("fused_activation_function") == 4 and not step.options["diagonal_recurrent_tensors"]
    require(is_plain and max(extras, default=-1) < 0, "only the plain LSTM with tanh is supported")
    require(r.tensors[_input(step, 0)].type == "float32", "an LSTM of integers is not supported")
    inputs = [r.real(_input(step, position)) for position in (*range(9), *range(12, 16))]
    return r.operator("UnidirectionalSequenceLSTM", inputs, {k: step.options[k] for k in ("cell_clip", "time_major")})


def _struct(step: Step, *fields: str) -> dict[str, int]:
    """MediaPipe's operators keep a C struct of ints, which starts with the padding, counted from 1."""
    require(len(step.custom or b"") >= 4 * (len(fields) + 1), "its options are too short")
    padding, *values = struct.unpack_from(f"<{len(fields) + 1}i", step.custom or b"")
    return {"padding": padding - 1, **dict(zip(fields, values, strict=True))}


def _mediapipe_pooling(step: Step) -> dict[str, Any]:
    options = _struct(step, "stride_w", "stride_h", "filter_width", "filter_height", "activation")
    require(not options["activation"], "an activation within it is not supported")
    return _pooling(options)


@_translates("MaxPoolingWithArgmax2D")
def pool_with_positions(r: Reader, step: Step) -> Sequence[Value]:
    require(len(step.outputs) == 2, "it must have two outputs")
    return r.operator(step.type, [_x(r, step)], _mediapipe_pooling(step), 2)


@_translates("MaxUnpooling2D")
def unpool(r: Reader, step: Step) -> Sequence[Value]:
    attributes, places = _mediapipe_pooling(step), r.positions.get(_input(step, 1))
    pooling = places and places.node
    if not pooling:
        raise Unsupported("its positions must come from MaxPoolingWithArgmax2D")
    del attributes["padding"]
    return r.operator(step.type, [_x(r, step), places, pooling.inputs[0]], attributes)


@_translates("Convolution2DTransposeBias")
def conv_transpose_with_bias(r: Reader, step: Step) -> Value:
    x, w, attributes = _input(step, 0), _input(step, 1), _filtering(_struct(step, "stride_w", "stride_h"))
    (y,) = r.operator("Conv2DBackpropInput", [None, r.real(w, (3, 0, 1, 2)), r.real(x)], attributes)
    return _biased(r, step, y, x, w, 2)


def flexible_options(step: Step) -> dict[str, Any]:
    """A custom operator's FlexBuffer: a map of numbers, strings and lists of numbers."""

    def plain(item: Any) -> Any:
        if item.IsVector:  # Only such a one can hold others, and so itself.
            require(not item.IsMap and len(item.AsVector) <= len(step.custom or b""), "it nests")
            require(all(item.AsVector[i].IsNumeric for i in range(len(item.AsVector))), "it nests")
        return item.Value

    try:
        entries = flexbuffers.GetRoot(step.custom).AsMap
        require(len(entries) <= 256, "it has too many")
        return {entries.Keys[i].AsKey: plain(entries.Values[i]) for i in range(len(entries))}
    except (struct.error, TypeError, ValueError, IndexError, KeyError, OverflowError):
        raise Unsupported("its options are damaged") from None


@_translates("TFLite_Detection_PostProcess")
def detection_post_process(r: Reader, step: Step) -> Sequence[Value]:
    options = {key: value for key, value in flexible_options(step).items() if not key.startswith("_")}
    require(len(step.outputs) == 4, "it must have four outputs")
    return r.operator(step.type, [r.real(_input(step, position)) for position in range(3)], options, 4)
