"""Layers that combine neighbouring elements: convolution, pooling, resizing and dense layers."""

import math
from collections.abc import Sequence

from weldnn.formats.caffe import composites
from weldnn.formats.caffe.context import Context, layer_type
from weldnn.formats.caffe.text import Block
from weldnn.graph.core import Value
from weldnn.graph.ops.columns import Columns
from weldnn.graph.ops.conv import Conv, ConvTranspose
from weldnn.graph.ops.response import LocalResponse
from weldnn.graph.ops.shape import Repeat
from weldnn.graph.types import Shape, require
from weldnn.graph.window import Window

_POOLS = {"MAX": 0, "AVE": 1}
_MAX_WINDOW = 1 << 16
_DEPTH_OPTIONS = {"kernel": "kernel_depth", "stride": "temporal_stride", "pad": "temporal_pad"}


def _spatial_rank(layer: Context) -> int:
    require(3 <= len(layer.shape) <= 5, f"its input {layer.shape} must be batch, channels and 1 to 3 spatial axes")
    return len(layer.shape) - 2


def _per_axis(layer: Context, options: Block, stem: str, default: int | None) -> Shape:
    """A window's kernel, stride or pad, in any of the ways that Caffe and its 3-D forks write them."""
    rank, least, plain = _spatial_rank(layer), int(stem != "pad"), "kernel_size" if stem == "kernel" else stem
    sizes = options.integers(plain, least, _MAX_WINDOW)
    listed = options.block(f"{stem}_shape").integers("dim", least, _MAX_WINDOW)
    if any([options.has(f"{stem}_h"), options.has(f"{stem}_w")]):
        require(not sizes and not listed, f"it takes either {plain} or {stem}_h and {stem}_w")
        sizes = [options.integer(f"{stem}_{side}", 0 if stem == "pad" else None, least, _MAX_WINDOW) for side in "hw"]
    sizes = listed or sizes or [options.integer(plain, default)]
    if layer.type.endswith("3D"):
        depth = options.integer(_DEPTH_OPTIONS[stem], default, least, _MAX_WINDOW)
        sizes = [depth, *(sizes * 2 if len(sizes) == 1 else sizes)]
    require(len(sizes) in (1, rank), f"{plain} has {len(sizes)} entries for {rank} spatial axes")
    return tuple(sizes * (rank // len(sizes)))


def _window(layer: Context, options: Block, dilated: bool = True) -> Window:
    kernel, stride, pad = (_per_axis(layer, options, *pair) for pair in (("kernel", None), ("stride", 1), ("pad", 0)))
    dilation = options.integers("dilation", 1, _MAX_WINDOW) if dilated else []
    return Window.of(kernel, stride, pad, dilation or 1).per_axis(len(kernel))


@layer_type("Convolution NdConvolution Convolution3D", "convolution_param convolution3d_param")
@layer_type("ConvolutionDepthwise DepthwiseConvolution Deconvolution", "convolution_param")
def convolution(layer: Context, options: Block) -> Value:
    window, channels = _window(layer, options), layer.channels
    outputs, has_bias = options.integer("num_output", least=1), options.flag("bias_term", True)
    groups = options.integer("group", channels if "Depthwise" in layer.type else 1, least=1)
    require(layer.axis(options.integer("axis", 1)) == 1, "only axis 1 is supported for the channels")
    divides = channels % groups == outputs % groups == 0
    require(divides, f"{groups} groups must divide both its {channels} input and {outputs} output channels")
    fan_in = channels // groups * window.taps
    if layer.type == "Deconvolution":
        overlap = max(1, fan_in / math.prod(window.strides))
        weights = layer.filters((channels, outputs // groups, *window.size), overlap)
        y = layer.b.apply(ConvTranspose(window, groups), layer.x, weights)
    else:
        weights = layer.filters((outputs, channels // groups, *window.size), fan_in)
        y = layer.b.apply(Conv(window, groups), layer.x, weights)
    return layer.b.affine(y, None, layer.bias((outputs,), has_bias))


@layer_type("Im2col", "convolution_param")
def im2col(layer: Context, options: Block) -> Value:
    return layer.b.apply(Columns(_window(layer, options)), layer.x)


@layer_type("InnerProduct", "inner_product_param")
def inner_product(layer: Context, options: Block) -> Value:
    outputs, axis = options.integer("num_output", least=1), layer.axis(options.integer("axis", 1))
    transposed, has_bias = options.flag("transpose", False), options.flag("bias_term", True)
    b, length = layer.b, math.prod(layer.shape[axis:])
    if not b.sized:
        require(
            not layer.random or layer.stored, "its random weights need the input's size, which the definition lacks"
        )
        length = layer.stored.arrays[0].size // outputs if layer.stored else length
    weights = b.constant(layer.filters((length, outputs) if transposed else (outputs, length), length))
    rows = b.apply(composites.Rows(axis, length), layer.x)
    rows = b.reshape(rows, (1, length)) if axis == 0 else rows
    y = b.linear(rows, b.transpose(weights, (1, 0)) if transposed else weights, layer.bias((outputs,), has_bias))
    return b.reshape(y, (outputs,)) if axis == 0 else y


@layer_type("Pooling NdPooling Pooling3D", "pooling_param pooling3d_param")
def pooling(layer: Context, options: Block) -> Value | Sequence[Value]:
    kind = options.choice("pool", _POOLS, "MAX")
    mask = kind == "MAX" and layer.tops == 2
    # NdPooling is cuDNN's, which rounds down.
    round_up = options.flag("ceil_mode", layer.type != "NdPooling")
    round_up &= options.choice("round_mode", {"CEIL": 0, "FLOOR": 1}, "CEIL") == "CEIL"
    if options.flag("global_pooling", False):
        plain = set(_per_axis(layer, options, "stride", 1)) == {1} and not any(_per_axis(layer, options, "pad", 0))
        require(plain, "global pooling takes no stride and no padding")
        if mask:
            return layer.b.apply_many(composites.WholePlanePooling(), [layer.x], 2)
        return layer.b.global_pool(layer.x, "max" if kind == "MAX" else "mean")
    window = _window(layer, options, dilated=False)
    inside = all(pad < size for (pad, _), size in zip(window.pads, window.size, strict=True))
    require(inside, "the padding must be smaller than the kernel")
    return layer.b.apply_many(composites.Pooling(kind, window, round_up, mask), [layer.x], 1 + mask)


@layer_type("SPP", "spp_param")
def pyramid_pooling(layer: Context, options: Block) -> Value:
    kind, levels = options.choice("pool", _POOLS, "MAX"), options.integer("pyramid_height", least=1, most=16)
    if levels == 1:
        return layer.b.global_pool(layer.x, "max" if kind == "MAX" else "mean")
    return layer.b.apply(composites.PyramidPooling(kind, levels), layer.x)


@layer_type("LRN", "lrn_param")
def local_response(layer: Context, options: Block) -> Value:
    size = options.integer("local_size", 5, 1, 1023)
    alpha, beta, k = options.number("alpha", 1.0), options.number("beta", 0.75), options.number("k", 1.0)
    across = options.choice("norm_region", {"ACROSS_CHANNELS": 0, "WITHIN_CHANNEL": 1}, "ACROSS_CHANNELS")[0] == "A"
    require(size % 2, f"local_size must be odd, not {size}")
    # Within a channel, Caffe adds 1 whatever k is.
    return layer.b.apply(LocalResponse(size, alpha, beta, k if across else 1.0, across), layer.x)


def _pair(options: Block, first: str, second: str) -> Shape | None:
    if not any([options.has(first), options.has(second)]):
        return None
    return options.integer(first, least=1), options.integer(second, least=1)


@layer_type("Upsample", "upsample_param", bottoms=(1, 2))
def upsample(layer: Context, options: Block) -> Value:
    """With one input a nearest resize; with a pooling mask as the second, unpooling."""
    scale, scales = options.number("scale", 2.0, positive=True), _pair(options, "scale_h", "scale_w")
    require(scale.is_integer() and scale <= _MAX_WINDOW, f"scale must be a whole number up to {_MAX_WINDOW}")
    scales = scales or (int(scale),) * 2
    if len(layer.inputs) == 1:
        require(len(layer.shape) == 4, f"its input {layer.shape} must have 4 axes")
        return layer.b.apply(Repeat((1, 1, *scales)), layer.x)
    trim = tuple(int(options.flag(f"pad_out_{side}", False)) for side in "hw")
    return layer.b.apply(composites.Unpooling(_pair(options, "upsample_h", "upsample_w"), scales, trim), *layer.inputs)


@layer_type("Interp", "interp_param", bottoms=(1, 2))
def interp(layer: Context, options: Block) -> Value:
    factors = any([options.has("shrink_factor"), options.has("zoom_factor")])
    size, like = _pair(options, "height", "width"), layer.inputs[1] if len(layer.inputs) > 1 else None
    shrink, zoom = options.integer("shrink_factor", 1, least=1), options.integer("zoom_factor", 1, least=1)
    start, stop = (-options.integer(name, 0, -_MAX_WINDOW, 0) for name in ("pad_beg", "pad_end"))
    require(factors or size or like, "it needs zoom_factor, shrink_factor, height and width, or a second bottom")
    x = layer.x
    for axis in (-2, -1):
        x = layer.b.slice(x, axis, start, -stop or None)
    return layer.b.apply(composites.Interp(None if factors else size, shrink, zoom), x, like)
