"""Convolutions and matrix products."""

import itertools
import math
from dataclasses import replace

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.pooling import pixel_epilogue
from weldnn.graph.core import Value
from weldnn.graph.elements import FP32, Element
from weldnn.graph.ops.conv import Conv, MatMul
from weldnn.graph.ops.fused import ConvSum, Narrow, anchor_of
from weldnn.graph.ops.pool import AveragePool
from weldnn.graph.types import INT32, require
from weldnn.graph.window import Window
from weldnn.kernels.common.access import Epilogue, Frame, Reader
from weldnn.kernels.common.layout import Layout, Mode, channels_last, coalesce
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.conv.depthwise import Depthwise
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.problem import ConvProblem, Operand
from weldnn.kernels.matmul.batched import MatrixProduct
from weldnn.kernels.pooling.pool import Pooling
from weldnn.passes.quantized import is_depthwise

STEM_CHANNELS = 4


def _epilogue(low: Lowering, op: Conv, padded: bool) -> Epilogue:
    if not op.phases:
        return pixel_epilogue(low, padded)
    batch, channels, *spatial = shape = low.node.outputs[0].shape
    axes = itertools.chain(*((n // phases, phases) for n, phases in zip(spatial, op.phases, strict=True)))
    split = (batch, op.groups, channels // op.groups, *axes)
    frame = Frame(shape, (0, *range(3, len(split), 2)), (1, *range(4, len(split), 2), 2), split)
    return low.epilogue(frame, channels_last(len(shape)))


def _filters(low: Lowering, w: Value, element: Element, channels: int) -> Tensor:
    return low.arranged(w, channels_last(w.rank), element, channels)


def _stem(low: Lowering, op: Conv, x: Value, w: Value, element: Element) -> Operand:
    """A picture's few channels are padded to four. At an even stride two pixels then pass as one, for 16-byte loads."""
    window, pixels = op.window, low.arranged(x, channels_last(x.rank), element, STEM_CHANNELS)
    even = x.shape[-1] % 2 == window.strides[-1] % 2 == 0 and window.dilations[-1] == 1
    if not (even and w.constant and window.size[-1] > 1 and element.size == 2):
        return Operand(pixels, _filters(low, w, element, STEM_CHANNELS), window)
    b, (before, after) = low.constants, window.pads[-1]
    taps = (before % 2 + window.size[-1] + 1) // 2
    pads = [(0, 0), (0, STEM_CHANNELS - x.shape[1]), *[(0, 0)] * (w.rank - 3)]
    w = b.pad(b.wrap(w.constant), [*pads, (before % 2, 2 * taps - window.size[-1] - before % 2)])
    w = b.transpose(b.reshape(w, (*w.shape[:-1], taps, 2)), (0, w.rank, *range(1, w.rank)))
    w = b.reshape(w, (w.shape[0], 2 * STEM_CHANNELS, *w.shape[3:]))
    pairs, stride, before = x.shape[-1] // 2, window.strides[-1] // 2, (before + 1) // 2
    after = (window.output(x.shape[2:])[-1] - 1) * stride + taps - pairs - before
    window = replace(
        window,
        size=w.shape[2:],
        strides=(*window.strides[:-1], stride),
        pads=(*window.pads[:-1], (before, max(after, 0))),
        overhang=(*window.overhang[:-1], min(after, 0)),
    )
    layout = Layout.dense((x.shape[0], 2 * STEM_CHANNELS, *x.shape[2:-1], pairs), channels_last(x.rank))
    return Operand(replace(pixels, layout=layout, padded_to=0), _filters(low, w, element, 2 * STEM_CHANNELS), window)


def _operand(low: Lowering, op: Conv, x: Value, w: Value, element: Element) -> Operand:
    if op.groups > 1:
        return Operand(low.channels_last(x, element), _filters(low, w, element, 0), op.window)
    if x.shape[1] <= STEM_CHANNELS:
        return _stem(low, op, x, w, element)
    # Narrower loads cost less than a copy would, unless each is repeated for many taps.
    pixels = low.channels_last(x, element, least=element.vector // (4 if op.window.taps == 1 else 2))
    return Operand(pixels, _filters(low, w, element, pixels.width), op.window)


def _flops(out: Epilogue, *weights: Value) -> int:
    return 2 * out.frame.height * sum(w.type.size for w in weights)


@lowers(Conv)
def conv(low: Lowering, op: Conv, x: Value, w: Value) -> None:
    require(x.dtype != INT32, "a convolution of integers must have 8-bit operands, less their zero points")
    if is_depthwise(op, x):
        return _depthwise(low, op, x, w)
    element = low.multiplied_in()
    operand, out = _operand(low, op, x, w, element), _epilogue(low, op, padded=op.groups == 1)
    low.emit(Convolution(ConvProblem((operand,), out, op.groups, element, _flops(out, w))))


def _depthwise(low: Lowering, op: Conv, x: Value, w: Value, zero: int = 0) -> None:
    pixels, out = low.channels_last(x), _epilogue(low, op, padded=True)
    swap = (1, 0, *range(2, w.rank))
    if w.constant:
        filters = _filters(low, low.constants.transpose(low.constants.wrap(w.constant), swap), FP32, out.width)
    else:
        filters = low.arranged(w, (*range(1, w.rank), 0), FP32)
        filters = filters.view(filters.layout.transpose(swap))
    low.emit(Depthwise(pixels, filters, op.window, out, zero))


@lowers(ConvSum)
def conv_sum(low: Lowering, op: ConvSum, x: Value, w: Value, second_x: Value, second_w: Value) -> None:
    element = low.multiplied_in()
    operands = _operand(low, op.first, x, w, element), _operand(low, op.second, second_x, second_w, element)
    out = pixel_epilogue(low)
    low.emit(Convolution(ConvProblem(operands, out, 1, element, _flops(out, w, second_w))))


def _as_pixels(low: Lowering, x: Value, element: Element) -> Tensor:
    """The rows of a matrix, or of a batch of them, as pictures of one pixel."""
    tensor, leading = low.tensor(x), range(x.rank - 1)
    adjacent = tensor.layout.axes[-1] == coalesce([Mode(x.shape[-1], 1)])
    if tensor.element != element or not adjacent or len(tensor.layout.modes(leading)) > 1:
        tensor = low.arranged(x, range(x.rank), element)
    layout = tensor.layout
    return tensor.view(Layout((layout.modes(leading), layout.axes[-1], ()), layout.offset))


@lowers(MatMul)
def matmul(low: Lowering, op: MatMul, a: Value, b: Value) -> None:
    element, shape = low.multiplied_in(), low.node.outputs[0].shape
    order = tuple(range(len(shape)))
    on_tensor_cores = element.is_float or isinstance(anchor_of(low.node)[0], Narrow)
    if b.constant and math.prod(b.shape[:-2]) == 1 and on_tensor_cores:
        pixels, constants = _as_pixels(low, a, element), low.constants
        w = constants.transpose(constants.reshape(constants.wrap(b.constant), (*b.shape[-2:], 1)), (1, 0, 2))
        operand = Operand(pixels, _filters(low, w, element, pixels.width), Window())
        out = low.epilogue(Frame.of(shape, order), order, padded=True)
        return low.emit(Convolution(ConvProblem((operand,), out, 1, element, _flops(out, w))))
    tensors = [low.arranged(x, range(x.rank), element) if x.constant else low.tensor(x) for x in (a, b)]
    left, right = (Reader(x, Frame.of(shape[:-2] + x.shape[-2:], order)) for x in tensors)
    low.emit(MatrixProduct(left, right, low.epilogue(Frame.of(shape, order), order), element, on_tensor_cores))


@lowers(Narrow)
def narrow(low: Lowering, op: Narrow, x: Value, *others: Value) -> None:
    match op.of:
        case [AveragePool() as pool]:
            low.emit(Pooling(pool, low.channels_last(x), pixel_epilogue(low), op.zero))
        case [MatMul() as product]:
            matmul(low, product, x, *others)
        case [Conv() as one] if is_depthwise(one, x):
            _depthwise(low, one, x, others[0], op.zero)
        case [Conv() as one]:
            conv(low, one, x, *others)
        case [Conv() as first, Conv() as second]:
            conv_sum(low, ConvSum(first, second), x, *others)
