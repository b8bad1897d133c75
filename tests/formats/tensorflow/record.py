"""Writes `recorded.npz`: small models from TensorFlow and its converter, with TensorFlow's and LiteRT's results.

So the tests need neither. Run `python -m tests.formats.tensorflow.record [CASE ...]` with both installed.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

nn, raw, v1, image = tf.nn, tf.raw_ops, tf.compat.v1, tf.image
random = np.random.default_rng(0)
CASES = {}


def w(*shape):
    return (random.integers(-8, 9, shape) / 16).astype(np.float32)


def case(*shapes, forms=("pb", "tflite")):
    """A form is "pb", "tflite", or a way to quantise the latter."""
    return lambda function: CASES.setdefault(function.__name__, (function, shapes, forms))


@case((1, 7, 8, 4))
def convolutions(x):
    yield nn.relu6(nn.bias_add(nn.conv2d(x, w(3, 3, 4, 5), 2, "SAME"), w(5)))
    yield nn.conv2d(x, w(2, 3, 4, 3), [1, 2], "VALID")
    yield nn.conv2d(x, w(3, 2, 4, 3), 1, [[0, 0], [2, 0], [1, 3], [0, 0]], dilations=[2, 1])
    yield nn.conv2d(x, w(3, 3, 2, 6), 1, "SAME")
    yield nn.depthwise_conv2d(x, w(3, 3, 4, 2), [1, 2, 2, 1], "SAME")
    yield nn.atrous_conv2d(x, w(3, 3, 4, 2), 2, "SAME")
    yield v1.nn.depthwise_conv2d(x, w(3, 3, 4, 1), [1] * 4, "SAME", rate=[3, 2])


@case((1, 3, 4, 2))
def transposed_convolutions(x):
    yield nn.relu(nn.conv2d_transpose(x, w(3, 3, 3, 2), [1, 6, 8, 3], 2, "SAME") + w(3))
    yield nn.conv2d_transpose(x, w(4, 4, 3, 2), [1, 5, 7, 3], 2, "SAME")
    yield nn.conv2d_transpose(x, w(3, 2, 1, 2), [1, 8, 13, 1], [2, 3], "VALID")
    yield nn.conv2d_transpose(x, w(1, 1, 2, 2), [1, 6, 8, 2], 2, "SAME")


@case((1, 4, 5, 4, 2))
def volumes(x):
    yield nn.conv3d(x, w(2, 3, 3, 2, 3), [1, 1, 2, 1, 1], "SAME") + w(3)
    yield nn.conv3d_transpose(x, w(2, 3, 2, 3, 2), [1, 8, 5, 8, 3], [1, 2, 1, 2, 1], "SAME")


@case((2, 7, 6, 3))
def pools(x):
    yield nn.max_pool2d(x, 3, 2, "SAME")
    yield nn.max_pool2d(x, [2, 3], [1, 2], "VALID")
    yield nn.avg_pool2d(x, 3, 2, "SAME")
    yield nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75)
    yield tf.reduce_mean(x, [1, 2])


@case((2, 4, 6, 3), forms=["pb"])
def windows_of_tensorflow_alone(x):
    yield from nn.max_pool_with_argmax(x, 2, 2, "SAME")
    yield nn.max_pool_with_argmax(x, 3, 2, "SAME", include_batch_in_index=True)[1]
    pooled, window = nn.max_pool2d(x, 2, 2, "SAME"), {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
    yield raw.MaxPoolGrad(orig_input=x, orig_output=pooled, grad=pooled * 2, **window)
    yield raw.MaxPoolV2(input=x, **window)
    yield nn.max_pool3d(x[None], 2, 2, "SAME") + nn.avg_pool3d(x[None], 3, 2, "SAME")
    yield v1.nn.fused_batch_norm(x, w(3), w(3), w(3), w(3) + 1, is_training=False)[0]
    yield v1.nn.fused_batch_norm(x, w(3), w(3))[0]
    yield nn.bias_add(x, w(4), "NCHW")
    mirror = {"paddings": [[0, 0], [1, 2], [2, 0], [0, 0]], "mode": "REFLECT", "strides": [1] * 4, "padding": "VALID"}
    yield raw.FusedPadConv2D(input=x[:1], filter=w(2, 2, 3, 2), **mirror)
    yield raw.FusedResizeAndPadConv2D(input=x[:1], size=[5, 7], filter=w(2, 2, 3, 2), **mirror)
    for options in {}, {"align_corners": True}, {"half_pixel_centers": True}:
        yield raw.ResizeBicubic(images=x, size=[7, 5], **options)
    yield image.extract_patches(x, [1, 2, 3, 1], [1, 2, 3, 1], [1] * 4, "VALID")
    yield image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME")
    boxes = np.float32([[0.1, 0.2, 0.8, 0.9], [-0.3, 0.5, 1.2, 0.1]])
    yield image.crop_and_resize(x, boxes, [1, 0], [3, 4], extrapolation_value=5)


@case((1, 5, 14, 1))
def resizes(x):
    for options in {}, {"align_corners": True}, {"half_pixel_centers": True}:
        for size in [10, 28], [3, 46]:
            yield raw.ResizeBilinear(images=x, size=size, **options)
            yield raw.ResizeNearestNeighbor(images=x, size=size, **options)


@case((2, 4, 6, 4))
def rearrangements(x):
    yield nn.depth_to_space(x, 2)
    yield nn.space_to_depth(x, 2)
    yield tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]])
    yield tf.batch_to_space(x, [1, 2], [[1, 0], [2, 1]])
    yield tf.pad(x, [[0, 0], [1, 0], [0, 2], [0, 1]])
    yield tf.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]], constant_values=2)
    for mode in "REFLECT", "SYMMETRIC":
        yield tf.pad(x[:1], [[0, 0], [2, 1], [0, 3], [0, 0]], mode)
    yield tf.transpose(x, [0, 3, 1, 2])
    yield tf.concat([x, -x], -2)
    yield from tf.split(x, 2, 3)
    yield from tf.split(x, [1, -1, 2], 2)
    yield tf.stack(tf.unstack(x, axis=1)[::-2], -1)
    yield tf.tile(x[:1, :2], [2, 1, 1, 2])
    yield tf.reverse(x, [2, -1])
    yield tf.squeeze(tf.expand_dims(x[:1], -2), [0])
    yield tf.broadcast_to(x[0, 0, :, :1], [2, 6, 3])


@case((3, 4, 5))
def slices_and_gathers(x):
    yield from (x[1:, ::-2, 1:4:2], x[..., -1], x[:, None, 2], x[-1, ..., None], x[-9:9, 3:1:-1])
    yield tf.slice(x, [1, 0, 2], [-1, 2, 2])
    best = tf.argmax(x, 1, tf.int32)
    yield from (best, tf.argmin(x, -1), tf.gather(x, [[2, 0], [1, 1]], axis=1), tf.one_hot(best, 4, 2.0, -1.0, 1))
    yield tf.gather(x, best, axis=2, batch_dims=1)
    yield tf.gather_nd(x, [[0, 1], [2, 3]])
    yield tf.scatter_nd([[3], [1], [3]], x, [4, 4, 5])
    yield from tf.math.top_k(x, 2)


@case((3, 4), (4,))
def arithmetic(x, y):
    m = tf.math
    yield from (f(x, y) for f in (m.add, m.subtract, m.multiply, m.divide, m.maximum, m.minimum))
    yield from (f(x, y) for f in (m.floordiv, m.floormod, m.squared_difference, m.less, m.greater_equal, m.not_equal))
    yield from (f(x) for f in (m.abs, m.negative, m.floor, m.ceil, m.round, m.exp, m.sin, m.cos, m.sign, m.square))
    yield from (f(x) for f in (m.tanh, m.sigmoid, nn.relu, nn.relu6, nn.elu, nn.leaky_relu, nn.gelu, nn.silu))
    yield from (f(x * x + 1) for f in (m.sqrt, m.rsqrt, m.log))
    yield from (m.pow(m.abs(x), y), m.add_n([x, x * x, x]), tf.clip_by_value(x, -1, 1), tf.clip_by_value(x, 0, 1))
    yield x * nn.relu6(x + 3) * (1 / 6)
    yield m.atan2(x, x[::-1])
    yield tf.where((x > 0) & ~(y <= 0) | tf.equal(x, y), x, y)
    whole = tf.cast(x * 9, tf.int32)
    yield from (whole // -4, whole % 4)


@case((3, 4), forms=["pb"])
def arithmetic_of_tensorflow_alone(x):
    m = tf.math
    yield from (f(x) for f in (m.erf, m.erfc, m.atan, m.tan, m.softplus, m.reciprocal, nn.selu, nn.softsign))
    yield from (m.log1p(x * x), m.divide_no_nan(x, nn.relu(x)), m.is_nan(m.sqrt(x)), m.is_finite(1 / nn.relu(x)))
    yield v1.where(x[:, 0] > 0, x, -x)
    yield tf.tensor_scatter_nd_update(x, [[1, 2]], [9.0])
    yield tf.quantization.fake_quant_with_min_max_args(x, -1.1, 1.3, 4)
    yield tf.quantization.fake_quant_with_min_max_vars_per_channel(x, w(4) - 1, w(4) + 1, narrow_range=True)
    for mode in "MIN_FIRST", "MIN_COMBINED", "SCALED":
        for dtype in tf.quint8, tf.qint8:
            stored = tf.constant(random.integers(0, 128, (3, 4)), dtype)
            yield x + tf.quantization.dequantize(stored, -0.7, 1.9, mode)


@case((2, 3, 4))
def along_axes(x):
    yield from (f(x, [0, -1]) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod))
    yield from (tf.reduce_any(x > 1, 1, keepdims=True), tf.reduce_all(x < 1, 2))
    yield from (nn.softmax(x), nn.log_softmax(x), nn.softmax(x, 1), tf.math.l2_normalize(x, -1))
    yield tf.cumsum(x, 1, exclusive=True, reverse=True)


@case((2, 3, 4))
def products(x):
    yield nn.relu(tf.reshape(x, [6, 4]) @ w(4, 5) + w(5))
    yield tf.matmul(x[0], x[1], transpose_a=True)
    yield tf.matmul(x, x, adjoint_b=True)
    yield x @ w(4, 2)
    yield tf.einsum("bij,jkl->bikl", x, w(4, 2, 3))


@case((None, None, None, 3))
def free_sizes(x):
    n, h, width = tf.unstack(tf.shape(x)[:3])
    y = nn.conv2d(x, w(3, 3, 3, 2), 2, "SAME")
    yield tf.concat([image.resize(y, [h, width]), x], 3)
    yield nn.conv2d_transpose(y, w(3, 3, 1, 2), [n, h, width, 1], 2, "SAME")
    yield tf.reshape(y, [n, -1])
    yield tf.fill([n, 2], 3.0) + tf.cast(tf.range(n)[:, None] + tf.reduce_prod(tf.shape(x)), tf.float32)
    yield tf.zeros_like(y) + y


def _boxes(x):
    return tf.concat([tf.sigmoid(x[..., :2]) * 0.4, tf.sigmoid(x[..., 2:4]) * 0.7 + 0.4], -1)


@case((12, 5))
def counts(x):
    yield tf.where(x > 0.5)
    yield tf.boolean_mask(x, x[:, 0] > 0)
    found = {"boxes": _boxes(x), "scores": x[:, 4], "max_output_size": 9, "iou_threshold": 0.5, "score_threshold": -1}
    yield from raw.NonMaxSuppressionV4(**found, pad_to_max_output_size=True)


@case((2, 12, 7), forms=["pb"])
def suppression(x):
    yield tf.gather(x[0], image.non_max_suppression(_boxes(x[0]), x[0, :, 4], 20, 0.5, -1.0))
    yield from image.non_max_suppression_with_scores(_boxes(x[1]), x[1, :, 4], 3, 0.6)
    yield from image.combined_non_max_suppression(_boxes(x)[:, :, None], x[..., 4:], 3, 10, 0.5, 0.3)


@case((5, 2, 3), forms=["pb"])
def lstm(x):
    weights = {"cs_prev": w(2, 4), "h_prev": w(2, 4), "w": w(7, 16) * 4, "wci": w(4), "wcf": w(4), "wco": w(4)}
    found = raw.BlockLSTM(seq_len_max=5, x=x, b=w(16), cell_clip=0.7, use_peephole=True, **weights)
    yield from (found.cs, found.h)


@case((1, 8, 8, 3), forms=["pb", "tflite", "fp16", "weights", "int8", "uint8", "int16"])
def network(x):
    """Padding, batch norm, a residual, squeeze-and-excite, upsampling, a concatenation and a dense layer."""
    y = nn.conv2d(tf.pad(x * 0.5 + 0.1, [[0, 0], [0, 1], [0, 1], [0, 0]]), w(3, 3, 3, 16), 2, "VALID")
    y = nn.relu6(nn.batch_normalization(y, w(16), w(16) + 1, w(16), w(16) + 1, 1e-3))
    z = nn.relu(nn.depthwise_conv2d(tf.pad(y, [[0, 0], [1, 1], [1, 1], [0, 0]]), w(3, 3, 16, 1), [1] * 4, "VALID"))
    z *= tf.sigmoid(nn.conv2d(tf.reduce_mean(z, [1, 2], keepdims=True), w(1, 1, 16, 16), 1, "SAME"))
    y += nn.conv2d(z, w(3, 3, 16, 16) / 4, 1, "SAME") + w(16)
    low = image.resize(nn.max_pool2d(y, 2, 2, "VALID"), [4, 4], "nearest")
    y = nn.conv2d(tf.concat([y, low], 3), w(1, 1, 32, 8) / 2, 1, "SAME")
    yield y
    yield tf.reshape(y, [1, -1]) @ (w(128, 8) / 4) + w(8)


def _converted(function, form, feeds):
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    if form != "tflite":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if form == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    if "int" in form:
        converter.representative_dataset = lambda: [feeds]
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(form)
        wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [wide if form == "int16" else tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


def _in_litert(model, feeds):
    interpreter, arrays = Interpreter(model_content=model), {}
    inputs = sorted(interpreter.get_input_details(), key=lambda port: port["name"])
    for port, x in zip(inputs, feeds, strict=True):
        interpreter.resize_tensor_input(port["index"], x.shape)
    interpreter.allocate_tensors()
    for port, x in zip(inputs, feeds, strict=True):
        scale, zero = port["quantization"]
        limits = np.iinfo(port["dtype"]) if scale else None
        x = np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(port["dtype"]) if scale else x
        interpreter.set_tensor(port["index"], arrays.setdefault(f"in {port['name']}", x))
    interpreter.invoke()
    return arrays | {f"out {p['name']}": interpreter.get_tensor(p["index"]) for p in interpreter.get_output_details()}


def record(name):
    global random
    random, (draw, shapes, forms) = np.random.default_rng(0), CASES[name]
    specs = [tf.TensorSpec(shape, name=f"x{i}") for i, shape in enumerate(shapes)]
    function = tf.function(lambda *inputs: list(draw(*inputs)), autograph=False).get_concrete_function(*specs)
    sizes = ([n or (2, 5, 6)[axis] for axis, n in enumerate(shape)] for shape in shapes)
    feeds = [random.standard_normal(shape, np.float32) for shape in sizes]
    for form in forms:
        if form == "pb":
            model = function.graph.as_graph_def().SerializeToString()
            arrays = {f"in x{i}": x for i, x in enumerate(feeds)}
            arrays |= {f"out {t.op.name}": y for t, y in zip(function.outputs, function(*feeds), strict=True)}
        else:
            arrays = _in_litert(model := _converted(function, form, feeds), feeds)
        yield from ((f"{name}.{form} {key}", np.asarray(array)) for key, array in arrays.items())
        yield f"{name}.{form} model", np.frombuffer(model, np.uint8)


if __name__ == "__main__":
    path, chosen = Path(__file__).with_name("recorded.npz"), sys.argv[1:]
    entries = {key: array for key, array in np.load(path).items() if key.split(".")[0] not in chosen} if chosen else {}
    for name in chosen or CASES:
        entries.update(record(name))
    np.savez_compressed(path, **entries)
