"""Each kind of section as graph operations."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from weldnn.formats.darknet import ops
from weldnn.formats.darknet.activations import NORMALIZATION_EPS
from weldnn.formats.darknet.cfg import LARGEST, Section
from weldnn.formats.darknet.network import Network
from weldnn.formats.darknet.tree import TreeSoftmax, read_parents
from weldnn.graph.core import Value
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.types import FLOAT32, Array, Shape, require
from weldnn.graph.window import Window

Reader = Callable[[Network, Section], Value]
READERS: dict[str, Reader] = {}
"""By a section's name. A reader's own name is the usual one."""


def _section(*other_names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys((reader.__name__, *other_names), reader))
        return reader

    return register


def _strides(s: Section) -> tuple[int, int]:
    stride = s.integer("stride", 1)
    return s.integer("stride_y", stride), s.integer("stride_x", stride)


def _statistics(net: Network, channels: int, x: Value) -> list[Array]:
    """A batch norm's mean, variance and scale, which the file has in another order."""
    scale, mean, variance = (net.take(role, (1, channels), x) for role in ("scale", "mean", "variance"))
    return [mean, variance, scale]


def _normalize(net: Network, x: Value, blobs: list[Array]) -> Value:
    with net.layer(f"bn_{net.index}", "BatchNorm", blobs) as (mean, variance, scale, bias):
        return net.output(net.b.batch_norm(x, mean[0], variance[0], scale[0], bias[0], eps=1e-5))


def _untransposed(kernel: Array) -> Array:
    return kernel.reshape(-1, len(kernel)).T.reshape(kernel.shape)


@_section("conv")
def convolutional(net: Network, s: Section) -> Value:
    s.refuse("binary", "coordconv")
    x = net.planes(net.previous())
    channels, filters = net.shape(x)[1], s.integer("filters", 1)
    size, groups, dilation = s.integer("size", 1), s.integer("groups", 1), s.integer("dilation", 1)
    xnor, signs_only, blur, strides = s.flag("xnor"), s.flag("bin_output"), _antialiasing(s), _strides(s)
    if xnor and (groups > 1 or dilation > 1 or blur or strides[0] != strides[1]):
        raise s.error("this takes no groups, dilation, antialiasing or unequal strides", "xnor")
    if channels % groups or filters % groups:
        raise s.error(f"this does not divide both the {channels} input channels and the {filters} filters", "groups")
    padding = s.integer("padding", 0, least=0)
    padding, dilation = size // 2 if s.flag("pad") else padding, dilation if size > 1 else 1
    normalized = s.flag("batch_normalize") | s.flag("cbn")

    kernel, bias, statistics = _filters(net, s, x, (filters, channels // groups, size, size), normalized)
    with net.layer(f"conv_{net.index}", "Convolution", [kernel] if normalized else [kernel, bias]) as blobs:
        if xnor:
            y = _xnor(net, x, blobs[0], strides, padding)
        else:
            stride = 1 if blur else strides
            y = net.b.conv(x, blobs[0], stride=stride, padding=padding * dilation, dilation=dilation, groups=groups)
        y = net.output(y if normalized else net.b.affine(y, None, blobs[1][0]))
    y = _normalize(net, y, [*statistics, bias]) if normalized else y
    if xnor and signs_only:  # Darknet drops the activation, since the next layer takes only signs.
        s.text("activation")
        return y
    return _blurred(net, net.activate(y, "logistic"), blur, strides)


def _filters(net: Network, s: Section, x: Value, shape: Shape, normalized: bool) -> tuple[Array, Array, list[Array]]:
    """The kernel, the bias and the statistics: the next in the weights, or those of an earlier layer."""
    flipped = s.flag("flipped")
    if s.text("share_index") is None:
        bias = net.take("bias", (1, shape[0]), x)
        statistics = _statistics(net, shape[0], x) if normalized else []
        kernel = net.take("kernel", shape, x)
        found = _untransposed(kernel) if flipped else kernel, bias, statistics
    else:
        shared = net.convolutions.get(net.positions("share_index")[0])
        if not shared or shared[0].shape != shape or bool(shared[2]) != normalized:
            raise s.error(f"expected a convolution with filters {shape} and the same batch_normalize", "share_index")
        found = shared
    net.convolutions[net.index] = found
    return found


def _xnor(net: Network, x: Value, kernel: Array, strides: tuple[int, int], padding: int) -> Value:
    """Signs times signs, scaled by each filter's mean magnitude. Padding is a 0 bit, so it counts as -1."""
    b = net.b
    signs = b.pad(b.cast(x > 0, FLOAT32) * 2 - 1, [(0, 0), (0, 0), *[(padding, padding)] * 2], value=-1)
    y = b.conv(signs, b.cast((w := b.constant(kernel)) > 0, FLOAT32) * 2 - 1, stride=strides)
    return b.affine(y, b.reduce(b.map("abs", w), "mean", (1, 2, 3), keepdims=False), None)


def _antialiasing(s: Section) -> int:
    """The size of the blur that takes over the layer's stride, or 0."""
    return {0: 0, 2: 2}.get(s.integer("antialiasing", 0, least=0), 3)


def _blurred(net: Network, x: Value, size: int, strides: tuple[int, int]) -> Value:
    if not size:
        return x
    taps, channels = np.array([1, 2, 1] if size == 3 else [2, 2]) / 4, net.shape(x)[1]
    with net.layer(f"blur_{net.index}", "Convolution"):
        kernel = np.tile(np.outer(taps, taps), (channels, 1, 1, 1))
        return net.output(net.b.conv(x, kernel, stride=strides, padding=size - 2, groups=channels))


@_section()
def local(net: Network, s: Section) -> Value:
    x, filters, size = net.planes(net.previous()), s.integer("filters", 1), s.integer("size", 1)
    padding, (_, channels, *plane) = s.integer("pad", 0, least=0), net.shape(x)
    if padding and size != 2 * padding + 1:  # Darknet pads by this number, yet keeps the map's size.
        raise s.error(f"this suits only size={2 * padding + 1}", "pad")
    window = Window.of((size, size), s.integer("stride", 1), padding).resolve(tuple(plane))
    places = window.output(tuple(plane))
    bias = net.take("bias", (filters, *places), x)
    kernel = net.take("kernel", (math.prod(places) * filters, channels * size * size), x)
    with net.layer(f"local_{net.index}", "Local", [kernel, bias]) as blobs:
        y = net.b.apply(ops.LocallyConnected(window), x, blobs[0].reshape(*places, filters, -1))
        y = net.output(y + blobs[1])
    return net.activate(y, "logistic")


@_section()
def crop(net: Network, s: Section) -> Value:
    size = s.integer("crop_height", 1), s.integer("crop_width", 1)
    with net.layer(f"crop_{net.index}", "Crop"):
        y = net.b.apply(ops.CentreCrop(size), net.planes(net.previous()))
        return net.output(y if s.flag("noadjust") else y * 2 - 1)


@_section("conn")
def connected(net: Network, s: Section) -> Value:
    outputs, normalized = s.integer("output", 1), s.flag("batch_normalize")
    x = net.b.flatten(net.planes(net.previous()))
    bias = net.take("bias", (1, outputs), x)
    kernel = net.take("kernel", (outputs, net.shape(x)[1]), x)
    kernel = _untransposed(kernel) if net.weights.transposed else kernel
    statistics = _statistics(net, outputs, x) if normalized else []
    with net.layer(f"fullyConnected_{net.index}", "InnerProduct", [kernel] if normalized else [kernel, bias]) as blobs:
        y = net.output(net.b.linear(x, blobs[0], None if normalized else blobs[1][0]))
    return net.activate(_normalize(net, y, [*statistics, bias]) if normalized else y, "logistic")


@_section()
def batchnorm(net: Network, s: Section) -> Value:
    x = net.planes(net.previous())
    channels = net.shape(x)[1]
    bias = np.zeros((1, channels), FLOAT32) if net.original else net.take("bias", (1, channels), x)
    return _normalize(net, x, [*_statistics(net, channels, x), bias])


@_section()
def activation(net: Network, s: Section) -> Value:
    return net.activate(dropout(net, s), "linear")


def _pool(net: Network, s: Section, prefix: str, pool: Callable[..., Value], blur: int = 0) -> Value:
    size = s.integer("size", s.integer("stride", 1))
    padding = s.integer("padding", size - 1, least=0)
    sides = padding // 2, padding - padding // 2
    if sides[1] >= size:
        raise s.error(f"this leaves windows of size {size} that hold only padding", "padding")
    with net.layer(f"{prefix}_{net.index}", "Pooling"):
        y = net.output(pool(net.planes(net.previous()), size, stride=1 if blur else _strides(s), padding=[sides]))
    return _blurred(net, y, blur, _strides(s))


@_section("max")
def maxpool(net: Network, s: Section) -> Value:
    s.refuse("maxpool_zero_nonmax")
    kept = s.integer("out_channels", 1)
    if not s.flag("maxpool_depth"):
        return _pool(net, s, "pool", net.b.max_pool, _antialiasing(s))
    s.refuse("antialiasing")
    s.asked.update(("size", "stride", "stride_x", "stride_y", "padding"))  # Across channels there is no window.
    x = net.planes(net.previous())
    channels = net.shape(x)[1]
    if channels % kept:
        raise s.error(f"this does not divide {channels} channels", "out_channels")
    with net.layer(f"pool_{net.index}", "Pooling"):
        if kept == 1:
            return net.output(net.b.reduce(x, "max", [1]))
        return net.output(functools.reduce(functools.partial(net.b.map, "max"), net.b.split(x, channels // kept)))


@_section("local_avg")
def local_avgpool(net: Network, s: Section) -> Value:
    return _pool(net, s, "local_avgpool", net.b.average_pool)


@_section("avg")
def avgpool(net: Network, s: Section) -> Value:
    with net.layer(f"avgpool_{net.index}", "Pooling"):
        return net.output(net.b.global_pool(net.planes(net.previous())))


@_section()
def route(net: Network, s: Section) -> Value:
    parts, groups, group = net.earlier("layers"), s.integer("groups", 1), s.integer("group_id", 0, least=0)
    if group >= groups:
        raise s.error(f"there are only groups 0 to {groups - 1}", "group_id")
    type = "Concat" if len(parts) > 1 else "Slice" if groups > 1 else "Identity"
    with net.layer(f"{type.lower()}_{net.index}", type):
        if type == "Identity":
            return net.output(parts[0])
        parts = [net.planes(part) for part in parts]
        shapes = [net.shape(part) for part in parts]
        if len({shape[2:] for shape in shapes}) > 1:
            sizes = " and ".join(f"{shape[3]}x{shape[2]}" for shape in shapes)
            raise s.error(f"cannot join maps of {sizes}; check these layers, and width and height in [net]", "layers")
        if uneven := [shape[1] for shape in shapes if shape[1] % groups]:
            raise s.error(f"this does not divide {uneven[0]} channels", "groups")
        if groups > 1:
            widths = [shape[1] // groups for shape in shapes]
            parts = [net.b.slice(x, 1, group * n, (group + 1) * n) for x, n in zip(parts, widths, strict=True)]
        return net.output(net.b.concat(parts) if len(parts) > 1 else parts[0])


def _normalized_mix(mix: Array, normalization: str) -> Array:
    if normalization == "none":
        return mix
    # The relu that Darknet trains these weights with never falls below 0.001.
    mix = np.exp(mix - mix.max(0)) if normalization == "softmax" else np.maximum(mix, 0.001)
    return mix / (mix.sum(0) + NORMALIZATION_EPS)


@_section()
def shortcut(net: Network, s: Section) -> Value:
    x, *others = map(net.planes, [net.previous(), *net.earlier("from")])
    alpha, beta, channels = s.number("alpha", 1), s.number("beta", 1), net.shape(x)[1]
    kind = s.choice("weights_type", "none", ("none", "per_feature", "per_layer", "per_channel"))
    normalization = s.choice("weights_normalization", "none", ("none", "relu", "avg_relu", "softmax"))
    shape = 1 + len(others), channels if kind == "per_channel" else 1
    with net.layer(f"shortcut_{net.index}", "Eltwise", [] if kind == "none" else [net.take("mix", shape, x)]) as blobs:
        if blobs:
            first, *rest = _normalized_mix(blobs[0], normalization)
            x = net.b.affine(x, first, None)
            for i, (other, mix) in enumerate(zip(others, rest, strict=True)):
                shared = min(channels, net.shape(other)[1])
                others[i] = net.b.affine(net.b.slice(other, 1, 0, shared), mix[:shared], None)
        for i, other in enumerate(others):
            x = net.b.apply(ops.Residual(1.0 if i else alpha, beta), x, other)
        net.output(x)
    return net.activate(x, "linear")


def _gate(net: Network, s: Section, type: str, shared: tuple[int, ...]) -> Value:
    x, *more = net.earlier("from")
    if more:
        raise s.error("expected one layer", "from")
    with net.layer(f"{s.kind}_{net.index}", type):
        y = net.output(net.b.apply(ops.Gate(shared), net.planes(x), net.planes(net.previous())))
    return net.activate(y, "linear")


@_section()
def scale_channels(net: Network, s: Section) -> Value:
    return _gate(net, s, "Scale", (1,) if s.flag("scale_wh") else (2, 3))


@_section()
def sam(net: Network, s: Section) -> Value:
    return _gate(net, s, "Eltwise", ())


@_section()
def upsample(net: Network, s: Section) -> Value:
    stride, scale = s.integer("stride", 2, least=-LARGEST), s.number("scale", 1)
    if stride == 0:
        raise s.error("the stride must not be 0", "stride")
    with net.layer(f"upsample_{net.index}", "Resize"):
        x = net.planes(net.previous())
        if stride > 0:
            y = net.b.apply(Repeat((1, 1, stride, stride)), x)
        else:  # A negative stride sums blocks of pixels.
            y, scale = net.b.average_pool(x, -stride), scale * stride * stride
        return net.output(y if scale == 1 else y * scale)


@_section("reorg3d")
def reorg(net: Network, s: Section) -> Value:
    s.refuse("extra", "flatten", *["reverse"] * (s.kind == "reorg3d"))
    op = ops.Reorg(s.integer("stride", 1), s.flag("reverse"), scrambled=s.kind == "reorg")
    with net.layer(f"reorg_{net.index}", "Reorg"):
        return net.output(net.b.apply(op, net.planes(net.previous())))


@_section("soft")
def softmax(net: Network, s: Section) -> Value:
    groups, temperature, spatial = s.integer("groups", 1), s.number("temperature", 1), s.flag("spatial")
    if temperature <= 0:
        raise s.error("the temperature must be positive", "temperature")
    with net.layer(f"softmax_{net.index}", "Softmax"):
        x = net.previous()
        if spatial:
            s.refuse("tree")
            return net.output(net.b.softmax(x, 1))
        x = x if temperature == 1 else x / temperature
        if s.text("tree") is None:
            return net.output(net.b.apply(ops.GroupSoftmax(groups), x))
        parents = read_parents(s, math.prod(net.shape(x)))
        net.b.name(net.b.apply(TreeSoftmax(parents, absolute=True), x), f"softmax_{net.index}/absolute")
        return net.output(net.b.apply(TreeSoftmax(parents), x))


@_section()
def dropout(net: Network, s: Section) -> Value:
    with net.layer(f"identity_{net.index}", "Identity"):
        return net.output(net.previous())


@_section()
def cost(net: Network, s: Section) -> Value:
    return dropout(net, s)


@_section()
def contrastive(net: Network, s: Section) -> Value:
    """A loss. Beside a detector, the embeddings that it reads are there for those who name them."""
    if s.integer("yolo_layer", 0, least=-LARGEST):
        net.leave_out()
    return dropout(net, s)


def _anchors(s: Section) -> Array:
    count, anchors = s.integer("num", 1), s.numbers("anchors")
    if len(anchors) < 2 * count or len(anchors) % 2:
        raise s.error(f"num={count} needs {2 * count} numbers, and there are {len(anchors)}", "anchors")
    return np.array(anchors[: 2 * count], FLOAT32).reshape(count, 2)


def _decode(
    net: Network, s: Section, name: str, anchors: Array, picture: Value | None, op: ops.DecodeBoxes, extra: int = 5
) -> Value:
    """`op` gets the anchors here. `extra` is the number of channels that an anchor has beside its classes."""
    overlap = s.number("nms_threshold", 0.4 if s.kind == "region" else 0)
    if overlap < 0:
        raise s.error("the threshold must not be negative", "nms_threshold")
    with net.layer(f"permute_{net.index}", "Permute"):
        head = net.output(net.b.transpose(net.planes(net.previous()), (0, 2, 3, 1)))
    classes, channels = s.integer("classes", 20, least=0), net.shape(head)[3]
    require(
        channels == len(anchors) * (extra + classes),
        f"{len(anchors)} anchors and classes={classes} need filters={len(anchors) * (extra + classes)} "
        f"in the layer before, which has {channels}",
    )
    with net.layer(name, "Region", [anchors.reshape(1, -1)], stored=False) as (flat,):
        pairs = tuple((width, height) for width, height in flat.reshape(-1, 2).tolist())
        rows = net.output(net.b.apply(replace(op, anchors=pairs), head, picture))
        if overlap:  # OpenCV's layer goes on to suppress boxes, and Darknet's does not. Only `dnn` asks for this.
            net.layers[-1].outputs = (f"{name}/nms",)
            net.b.name(net.b.apply(ops.SuppressScores(overlap), rows), f"{name}/nms")
        return rows


def _masked_anchors(s: Section) -> Array:
    anchors = _anchors(s)
    mask = s.integers("mask", range(len(anchors)), least=0)
    if max(mask) >= len(anchors):
        raise s.error(f"there are only anchors 0 to {len(anchors) - 1}", "mask")
    return anchors[mask]


@_section()
def yolo(net: Network, s: Section) -> Value:
    anchors = _masked_anchors(s)
    op = ops.DecodeBoxes((), s.number("thresh", 0.2), s.number("scale_x_y", 1), s.flag("new_coords"))
    return _decode(net, s, f"yolo_{net.index}", anchors, net.picture, op)


@_section("Gaussian_yolo")
def gaussian_yolo(net: Network, s: Section) -> Value:
    anchors, points = _masked_anchors(s), {"center": 0.0, "left_top": 0.5, "right_bottom": -0.5}
    to_centre = points[s.choice("yolo_point", "center", points)]
    op = ops.DecodeGaussianBoxes((), s.number("thresh", 0.2), s.number("scale_x_y", 1), to_centre=to_centre)
    return _decode(net, s, f"yolo_{net.index}", anchors, net.picture, op, extra=9)


def _detection_name(net: Network, s: Section, coords: int) -> str:
    if s.integer("coords", coords) != 4:
        raise s.error("only boxes of 4 coordinates are supported", "coords")
    taken = any(layer.name == "detection_out" for layer in net.layers)
    return f"detection_out_{net.index}" if taken else "detection_out"


@_section()
def region(net: Network, s: Section) -> Value:
    s.refuse("background")
    name, threshold, softmax = _detection_name(net, s, 4), s.number("thresh", 0.001), s.flag("softmax")
    least = 0.5 if s.integer("classfix", 0, least=-1) == -1 else 0.0
    op = ops.DecodeBoxes((), threshold, softmax=softmax, least_objectness=least)
    if s.text("tree") is not None:
        op = ops.DecodeTreeBoxes(
            (), threshold, least_objectness=least, parents=read_parents(s, s.integer("classes", 20))
        )
    return _decode(net, s, name, _anchors(s), None, op)


@_section()
def detection(net: Network, s: Section) -> Value:
    name, x = _detection_name(net, s, 1), net.planes(net.previous())
    side, count, classes = s.integer("side", 7), s.integer("num", 1), s.integer("classes", 1)
    needed, found = side * side * (5 * count + classes), math.prod(net.shape(x))
    require(found == needed, f"side={side}, num={count} and classes={classes} need {needed} values, not {found}")
    op = ops.DecodeGridBoxes(
        (), s.number("thresh", 0.001), softmax=s.flag("softmax"), grid=(side, count, classes), squares=s.flag("sqrt")
    )
    with net.layer(name, "Region"):
        return net.output(net.b.apply(op, x))
