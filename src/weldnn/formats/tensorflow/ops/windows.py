"""Convolution, pooling and resizing."""

import math
from typing import Literal

import numpy as np

from weldnn.formats.onnx.ops.common import number, positions
from weldnn.formats.onnx.ops.indexing import gather
from weldnn.formats.onnx.table import Ints
from weldnn.formats.tensorflow.ops.shapes import IndexType, mirror_pad, pairs_in
from weldnn.formats.tensorflow.table import converts, integers, sizes_in
from weldnn.graph.core import Value
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.layout import channels_first, channels_last
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool
from weldnn.graph.ops.resample import Resize
from weldnn.graph.trace import Tracer
from weldnn.graph.types import FLOAT32, require
from weldnn.graph.window import Window

Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
Padding = Literal["SAME", "VALID", "EXPLICIT"]
Filters = Literal["HWIO", "OIHW"]
"""TensorFlow's order, or the graph's own. TensorFlow Lite's reader arranges weights while they are still integers."""

_LONGEST = 1 << 16
"""The most that a window spans, and that a resize gives along an axis."""


def _first(x: Value, format: Format) -> Value:
    return channels_first(x) if format.endswith("C") else x


def _back(y: Value, format: Format) -> Value:
    return channels_last(y) if format.endswith("C") else y


def _spatial(values: tuple, format: Format, neutral: object = 1) -> tuple:
    """Of an attribute with an entry for every axis. An absent one is neutral."""
    if not values:
        return (neutral,)
    others = (values[0], values[-1 if format.endswith("C") else 1]) if len(values) > 3 else None
    require(others == (neutral, neutral), f"{values} must leave the batch and the channels alone")
    return values[1:-1] if format.endswith("C") else values[2:]


def _window(format: Format, size: Ints, strides: Ints, padding: Padding, pads: Ints = (), rates: Ints = ()) -> Window:
    require(max((0, *size, *strides, *pads, *rates)) <= _LONGEST, f"its window is over the limit of {_LONGEST}")
    explicit = _spatial(tuple(zip(pads[::2], pads[1::2], strict=True)), format, (0, 0))
    sizes, steps, dilations = (_spatial(values, format) for values in (size, strides, rates))
    return Window.of(sizes, steps, explicit if padding == "EXPLICIT" else padding, dilations)


def _filters(b: Tracer, w: Value, depthwise: bool = False) -> Value:
    if depthwise:
        w = b.reshape(w, (*w.shape[:-2], 1, w.shape[-2] * w.shape[-1]))
    return b.transpose(w, (w.rank - 1, w.rank - 2, *range(w.rank - 2)))


def _conv(b: Tracer, x: Value, w: Value, window: Window) -> Value:
    return b.apply(Conv(window, max(b.size(x, 1) // b.size(w, 1), 1)), x, w)


def _enter_conv(op_type: str) -> None:
    @converts(op_type)
    def conv(
        b: Tracer,
        x: Value,
        w: Value,
        *,
        strides: Ints,
        padding: Padding,
        explicit_paddings: Ints = (),
        dilations: Ints = (),
        data_format: Format = "NHWC",
        filter_format: Filters = "HWIO",
    ) -> Value:
        w = w if filter_format == "OIHW" else _filters(b, w, op_type.startswith("Depthwise"))
        window = _window(data_format, (), strides, padding, explicit_paddings, dilations)
        return _back(_conv(b, _first(x, data_format), w, window), data_format)


for _op_type in "Conv2D", "Conv3D", "DepthwiseConv2dNative":
    _enter_conv(_op_type)


@converts("AtrousConv")
def atrous_conv(
    b: Tracer,
    x: Value,
    w: Value,
    rates: Value,
    pads: Value,
    crops: Value | None = None,
    *,
    strides: Ints,
    depthwise: bool,
) -> Value:
    """SpaceToBatchND, a convolution and BatchToSpaceND. Without crops it is OpenCV's, which pads both sides alike."""
    pairs = pairs_in(b, pads)
    cuts = pairs_in(b, crops) if crops else [(0, after - before) for before, after in pairs]
    left = np.subtract(pairs, cuts)
    window = Window.of(1, _spatial(strides, "NHWC"), left.clip(0).tolist(), integers(b, rates))
    y = _conv(b, channels_first(x), _filters(b, w, depthwise), window)
    for axis, (before, after) in enumerate(left.clip(None, 0).tolist(), 2):
        y = b.slice(y, axis, -before, after or None)
    return channels_last(y)


@converts("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_transpose(
    b: Tracer,
    shape: Value | None,
    w: Value,
    x: Value,
    *,
    strides: Ints,
    padding: Padding,
    explicit_paddings: Ints = (),
    dilations: Ints = (),
    data_format: Format = "NHWC",
    filter_format: Filters = "HWIO",
) -> Value:
    """The padding is that of the convolution which this one undoes. MediaPipe's states no shape."""
    x, w = _first(x, data_format), w if filter_format == "OIHW" else _filters(b, w)
    window = _window(data_format, (), strides, padding, explicit_paddings, dilations)
    spans = window.resolve(x.shape[2:], w.shape[2:]).spans
    whole = [(n - 1) * stride + span for n, stride, span in zip(x.shape[2:], window.strides, spans, strict=True)]
    if shape:
        stated = sizes_in(b, shape)
        sizes = stated if len(stated) == len(whole) else stated[1:-1] if data_format.endswith("C") else stated[2:]
    else:
        sizes = list(map(min, whole, np.multiply(x.shape[2:], window.strides).tolist())) if window.same else whole
    forward = window.resolve(tuple(sizes), w.shape[2:])
    require(forward.output(tuple(sizes)) == x.shape[2:], f"an input of size {x.shape[2:]} cannot give {tuple(sizes)}")
    pads = [(before, full - before - n) for (before, _), full, n in zip(forward.pads, whole, sizes, strict=True)]
    return _back(b.apply(ConvTranspose(Window.of(1, window.strides, pads, window.dilations)), x, w), data_format)


@converts("ExtractImagePatches")
def patches(b: Tracer, x: Value, *, ksizes: Ints, strides: Ints, rates: Ints, padding: Padding) -> Value:
    window = _window("NHWC", ksizes, strides, padding, (), rates).resolve(x.shape[1:3])
    sizes, x = window.output(x.shape[1:3]), b.pad(x, [(0, 0), *window.pads, (0, 0)])
    for axis, count, taps, stride, rate in zip(
        (1, 2), sizes, window.size, window.strides, window.dilations, strict=True
    ):
        picks = (np.arange(count)[:, None] * stride + np.arange(taps) * rate).ravel()
        x = gather(b, x, b.constant(picks), axis=axis)
    apart = b.reshape(x, (x.shape[0], sizes[0], window.size[0], sizes[1], window.size[1], x.shape[3]))
    return b.flatten(b.transpose(apart, (0, 1, 3, 2, 4, 5)), 3)


@converts("MaxPool", "MaxPool3D")
def max_pool(
    b: Tracer,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    explicit_paddings: Ints = (),
    data_format: Format = "NHWC",
) -> Value:
    window = _window(data_format, ksize, strides, padding, explicit_paddings)
    return _back(b.apply(MaxPool(window), _first(x, data_format)), data_format)


@converts("MaxPoolV2")
def max_pool_by_inputs(
    b: Tracer, x: Value, ksize: Value, strides: Value, *, padding: Padding, data_format: Format = "NHWC"
) -> Value:
    size, steps = tuple(integers(b, ksize)), tuple(integers(b, strides))
    return max_pool(b, x, ksize=size, strides=steps, padding=padding, data_format=data_format)


@converts("AvgPool", "AvgPool3D")
def average_pool(
    b: Tracer, x: Value, *, ksize: Ints, strides: Ints, padding: Padding, data_format: Format = "NHWC"
) -> Value:
    window = _window(data_format, ksize, strides, padding)
    return _back(b.apply(AveragePool(window), _first(x, data_format)), data_format)


@converts("MaxPoolingWithArgmax2D", outputs=2)
def max_pool_with_positions(b: Tracer, x: Value, *, ksize: Ints, strides: Ints, padding: Padding) -> list[Value]:
    """MediaPipe's. Only unpooling reads its positions, so they count within a plane."""
    op = MaxPool(_window("NHWC", ksize, strides, padding), "plane")
    return list(map(channels_last, b.apply_many(op, [channels_first(x)], 2)))


@converts("MaxUnpooling2D")
def max_unpool(b: Tracer, x: Value, places: Value, like: Value, *, ksize: Ints, strides: Ints) -> Value:
    """MediaPipe's, to the size of what was pooled."""
    op = MaxUnpool(_window("NHWC", ksize, strides, "VALID"), like.shape[1:3])
    return channels_last(b.apply(op, channels_first(x), channels_first(places)))


@converts("MaxPoolWithArgmax", outputs=2)
def max_pool_with_argmax(
    b: Tracer,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    include_batch_in_index: bool = False,
    Targmax: IndexType = "int64",
) -> tuple[Value, Value]:
    y, places = max_pool_with_positions(b, x, ksize=ksize, strides=strides, padding=padding)
    flat = places * x.shape[3] + positions(b, x.shape[3], 3, 4)
    if include_batch_in_index:
        flat += positions(b, x.shape[0], 0, 4) * math.prod(x.shape[1:])
    return y, b.cast(flat, Targmax)


@converts("MaxPoolGrad")
def max_pool_gradient(
    b: Tracer,
    source: Value,
    pooled: Value,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    explicit_paddings: Ints = (),
    data_format: Literal["NHWC"] = "NHWC",
) -> Value:
    """Unpooling, as Keras models spell it."""
    require(all(k <= s for k, s in zip(ksize, strides, strict=True)), "windows that overlap are not supported")
    places = max_pool_with_positions(b, source, ksize=ksize, strides=strides, padding=padding)[1]
    return max_unpool(b, x, places, source, ksize=ksize, strides=strides)


def _sources(n: int, size: int, mode: str, corners: bool, centres: bool) -> np.ndarray:
    """In float32, since its rounding decides which pixel is TensorFlow's nearest."""
    require(n > 0 and 0 < size <= _LONGEST, f"cannot resize from {n} to {size}")
    step = np.float32(n - 1) / np.float32(size - 1) if corners and size > 1 else np.float32(n) / np.float32(size)
    at = (np.arange(size, dtype=FLOAT32) + np.float32(centres / 2)) * step
    if mode == "nearest":
        return np.floor(at.astype(np.float64) + corners / 2)
    at = (at - np.float32(centres / 2)).astype(np.float64)
    return np.rint(at * 1024) / 1024 if mode == "cubic" else at  # Its cubic weights come from a table.


def _resized(b: Tracer, x: Value, sizes: list[int], mode: str, corners: bool, centres: bool) -> Value:
    require(x.rank == 4 and len(sizes) == 2, "it takes an input of 4 axes, and a height and a width")
    op = Resize(mode=mode, rounding="floor", cubic_a=-0.5 if centres else -0.75, exclude_outside=centres)
    sources = {axis: (_sources(x.shape[axis - 1], sizes[axis - 2], mode, corners, centres), 1.0) for axis in (2, 3)}
    return channels_last(op.sample(b, channels_first(x if mode == "nearest" else b.cast(x, FLOAT32)), sources))


def _enter_resize(op_type: str, mode: str) -> None:
    @converts(op_type)
    def resize(
        b: Tracer,
        x: Value,
        size: Value,
        across: Value | None = None,
        *,
        align_corners: bool = False,
        half_pixel_centers: bool = False,
    ) -> Value:
        """OpenCV's text graphs may give two factors in place of a size."""
        sizes = [x.shape[1] * number(b, size), x.shape[2] * number(b, across)] if across else integers(b, size)
        return _resized(b, x, list(map(int, sizes)), mode, align_corners, half_pixel_centers)


_enter_resize("ResizeNearestNeighbor", "nearest")
_enter_resize("ResizeBilinear", "linear")
_enter_resize("ResizeBicubic", "cubic")

Mirror = Literal["REFLECT", "SYMMETRIC"]


@converts("FusedPadConv2D")
def pad_conv(b: Tracer, x: Value, pads: Value, w: Value, *, mode: Mirror, strides: Ints, padding: Padding) -> Value:
    padded = channels_first(mirror_pad(b, x, pads, mode=mode))
    return channels_last(_conv(b, padded, _filters(b, w), _window("NHWC", (), strides, padding)))


@converts("FusedResizeAndPadConv2D")
def resize_pad_conv(
    b: Tracer,
    x: Value,
    size: Value,
    pads: Value,
    w: Value,
    *,
    mode: Mirror,
    strides: Ints,
    padding: Padding,
    resize_align_corners: bool = False,
) -> Value:
    resized = _resized(b, x, integers(b, size), "linear", resize_align_corners, False)
    return pad_conv(b, resized, pads, w, mode=mode, strides=strides, padding=padding)
