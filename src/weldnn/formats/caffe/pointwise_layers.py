"""Activations, arithmetic and normalisation."""

import math

import numpy as np

from weldnn.formats.caffe.context import MANY, Context, layer_type
from weldnn.formats.caffe.text import Block
from weldnn.graph import activations
from weldnn.graph.core import Value
from weldnn.graph.ops.reduce import MVN, Normalize
from weldnn.graph.ops.response import UnitLength
from weldnn.graph.types import Shape, require

_PLAIN_FUNCTIONS = {"AbsVal": "abs", "BNLL": "softplus", "Sigmoid": "sigmoid", "TanH": "tanh", "Mish": "mish"}


@layer_type(" ".join(_PLAIN_FUNCTIONS), "sigmoid_param tanh_param")
def plain_function(layer: Context, options: Block) -> Value:
    return layer.b.map(_PLAIN_FUNCTIONS[layer.type], layer.x)


@layer_type("ReLU", "relu_param")
def relu(layer: Context, options: Block) -> Value:
    return activations.relu(layer.x, options.number("negative_slope", 0.0))


@layer_type("ReLU6", "relu6_param relu_param")
def relu6(layer: Context, options: Block) -> Value:
    return activations.clip(layer.x, 0.0, 6.0)


@layer_type("Clip", "clip_param")
def clip(layer: Context, options: Block) -> Value:
    floor, ceiling = options.number("min"), options.number("max")
    return activations.clip(layer.x, floor, max(floor, ceiling))  # Where the two cross, Caffe gives `min`.


@layer_type("ELU", "elu_param")
def elu(layer: Context, options: Block) -> Value:
    return activations.elu(layer.x, options.number("alpha", 1.0))


@layer_type("Swish", "swish_param")
def swish(layer: Context, options: Block) -> Value:
    beta = options.number("beta", 1.0)
    return activations.swish(layer.x) if beta == 1 else layer.x * activations.sigmoid(layer.x * beta)


@layer_type("PReLU", "prelu_param")
def prelu(layer: Context, options: Block) -> Value:
    slopes = layer.blob((1 if options.flag("channel_shared", False) else layer.channels,), centre=0.25)
    return layer.b.map("where", layer.x < 0, layer.b.affine(layer.x, slopes, None), layer.x)


@layer_type("Threshold", "threshold_param")
def threshold(layer: Context, options: Block) -> Value:
    return layer.b.cast(layer.x > options.number("threshold", 0.0), np.float32)


@layer_type("Power", "power_param")
def power(layer: Context, options: Block) -> Value:
    return _power(layer.x, options.number("power", 1.0), options)


def _power(x: Value, exponent: float, options: Block) -> Value:
    return activations.power(x, exponent, options.number("scale", 1.0), options.number("shift", 0.0))


@layer_type("Exp", "exp_param")
@layer_type("Log", "log_param")
def exp_or_log(layer: Context, options: Block) -> Value:
    x, base = _power(layer.x, 1, options), options.number("base", -1.0)
    require(base == -1 or (base > 0 and base != 1), f"base must be -1 for e, or positive and not 1; it is {base}")
    factor = 1 if base == -1 else math.log(base)
    if layer.type == "Exp":
        return layer.b.map("exp", activations.power(x, scale=factor))
    return activations.power(layer.b.map("log", x), scale=1 / factor)


@layer_type("Dropout", "dropout_param")
def dropout(layer: Context, options: Block) -> Value:
    ratio, scaled = options.number("dropout_ratio", 0.5), options.flag("scale_train", True)
    sampling = options.flag("sample_weights_test", False) or layer.training
    require(not sampling, "dropping values at random during inference is not supported")
    return layer.x if scaled else layer.x * (1 - ratio)


@layer_type("Eltwise", "eltwise_param", bottoms=(2, MANY))
def eltwise(layer: Context, options: Block) -> Value:
    operation = options.choice("operation", {"PROD": 0, "SUM": 1, "MAX": 2}, "SUM")
    coeffs, shapes = options.numbers("coeff"), [layer.b.type_of(x).shape for x in layer.inputs]
    require(len(set(map(len, shapes))) == 1, f"its inputs' shapes differ: {', '.join(map(str, shapes))}")
    op = {"PROD": "product", "SUM": "sum", "MAX": "max"}[operation]
    return layer.b.eltwise(layer.inputs, op, coeffs if coeffs and op != "max" else None)


def _term_axes(layer: Context, options: Block) -> tuple[int, Shape]:
    """Where a Scale or Bias layer's term lines up with its input, and the term's declared shape."""
    axis, count = options.integer("axis", 1), options.integer("num_axes", 1, least=-1)
    if len(layer.inputs) > 1:
        shape = layer.b.type_of(layer.inputs[1]).shape
        return layer.axis(axis) if shape else 0, shape
    axis = layer.axis(axis) if count else 0
    require(axis + count <= len(layer.shape), f"its input {layer.shape} has no {count} axes from axis {axis} on")
    return axis, layer.shape[axis : None if count < 0 else axis + count]


@layer_type("Scale", "scale_param", bottoms=(1, 2))
def scale(layer: Context, options: Block) -> Value:
    (axis, shape), has_bias = _term_axes(layer, options), options.flag("bias_term", False)
    factor = layer.inputs[1] if len(layer.inputs) > 1 else layer.blob(shape, centre=1)
    return layer.b.affine(layer.x, factor, layer.bias(shape, has_bias), axis)


@layer_type("Bias", "bias_param", bottoms=(1, 2))
def bias(layer: Context, options: Block) -> Value:
    axis, shape = _term_axes(layer, options)
    return layer.b.affine(layer.x, None, layer.inputs[1] if len(layer.inputs) > 1 else layer.blob(shape), axis)


@layer_type("Axpy", bottoms=3)
def axpy(layer: Context, options: Block) -> Value:
    """SENet's: a factor for each plane, times the second input, plus the third."""
    factors, x, y = layer.inputs
    product = layer.b.affine(x, factors, None, axis=0)
    layer.steps.append(("/scale", "Scale", product))
    return product + y


def _over_batch(layer: Context, eps: float) -> Value:
    axes = tuple(axis for axis in range(len(layer.shape)) if axis != 1)
    return layer.b.apply(Normalize(axes, eps=eps), layer.x)


@layer_type("BatchNorm", "batch_norm_param")
def batch_norm(layer: Context, options: Block) -> Value:
    eps, use_stored = options.number("eps", 1e-5), options.flag("use_global_stats", not layer.training)
    shape, affine = (layer.channels,), options.flag("scale_bias", False)
    mean, variance, count = layer.blob(shape), layer.blob(shape, centre=1), layer.blob((1,), centre=1, reach=0)
    factor, shift = (layer.blob(shape, centre=1), layer.blob(shape)) if affine else (None, None)
    if not use_stored:
        layer.steps.append(("/mvn", "MVN", _over_batch(layer, eps)))
        return layer.b.affine(layer.steps[-1][2], factor, shift)
    with np.errstate(all="ignore"):
        mean, variance = (total / count if count else np.zeros_like(total) for total in (mean, variance))
    return layer.b.batch_norm(layer.x, mean, variance, factor, shift, eps)


@layer_type("BN", "bn_param")
def fork_batch_norm(layer: Context, options: Block) -> Value:
    """SegNet's has a scale and a shift. PSPNet's and its relatives' also have a mean and a variance."""
    options.ignore("frozen")
    mode = options.choice("bn_mode", {"LEARN": 0, "INFERENCE": 1}, "LEARN")
    eps = options.number("var_eps", options.number("eps", 1e-5))
    moving = options.flag("moving_average", True)
    segnet = options.has("bn_mode") or not any(map(options.has, ("slope_filler", "frozen", "eps", "var_eps")))
    shape = (1, layer.channels, 1, 1)
    factor, shift = layer.blob(shape, centre=1).ravel(), layer.blob(shape).ravel()
    if len(layer.stored.arrays) == 2 if layer.stored else segnet:
        return layer.b.affine(layer.x if mode == "INFERENCE" else _over_batch(layer, 1e-9), factor, shift)
    mean, variance = layer.blob(shape).ravel(), layer.blob(shape, centre=1).ravel()
    if not moving:
        return layer.b.affine(_over_batch(layer, eps), factor, shift)
    return layer.b.batch_norm(layer.x, mean, variance, factor, shift, eps)


@layer_type("MVN", "mvn_param")
def mvn(layer: Context, options: Block) -> Value:
    split_axis = 1 if options.flag("across_channels", False) else 2
    op = MVN(split_axis, options.flag("normalize_variance", True), eps=0.0, eps_outside=options.number("eps", 1e-9))
    return layer.b.apply(op, layer.x)


@layer_type("Normalize", "norm_param normalize_param")
def normalize(layer: Context, options: Block) -> Value:
    end = len(layer.shape) if options.flag("across_spatial", True) else 2
    eps, shared = options.number("eps", 1e-10), options.flag("channel_shared", True)
    typical = math.sqrt(math.prod(layer.shape[1:end]))
    factors = layer.blob((1 if shared else layer.channels,), centre=typical, reach=typical / 10)
    return layer.b.affine(layer.b.apply(UnitLength(tuple(range(1, end)), eps), layer.x), factors, None)


@layer_type("Softmax", "softmax_param")
def softmax(layer: Context, options: Block) -> Value:
    return layer.b.softmax(layer.x, options.integer("axis", 1))


@layer_type("Reduction", "reduction_param")
def reduction(layer: Context, options: Block) -> Value:
    operation = options.choice("operation", {"SUM": 1, "ASUM": 2, "SUMSQ": 3, "MEAN": 4}, "SUM")
    axes, coeff = range(layer.axis(options.integer("axis", 0)), len(layer.shape)), options.number("coeff", 1.0)
    x = layer.b.map("abs", layer.x) if operation == "ASUM" else layer.x * layer.x if operation == "SUMSQ" else layer.x
    total = layer.b.reduce(x, "mean" if operation == "MEAN" else "sum", axes, keepdims=False)
    return activations.power(total, scale=coeff)
