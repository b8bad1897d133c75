"""Pooling and unpooling."""

import math

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.graph.core import Value
from weldnn.graph.elements import I32, index_element
from weldnn.graph.ops.pool import AveragePool, MaxPool, MaxUnpool
from weldnn.kernels.common.access import Epilogue, Frame
from weldnn.kernels.common.layout import channels_last
from weldnn.kernels.pooling.pool import Pooling
from weldnn.kernels.pooling.unpool import AnySet, UnpoolAnywhere, UnpoolWindows, windows_tile
from weldnn.passes.precision import pooling_of


def pixel_epilogue(low: Lowering, padded: bool = True) -> Epilogue:
    """The epilogue of a kernel whose rows are pixels and whose columns are channels."""
    shape = low.node.outputs[0].shape
    return low.epilogue(Frame.of(shape, channels_last(len(shape))), channels_last(len(shape)), padded)


@lowers(MaxPool, AveragePool)
def pool(low: Lowering, op: MaxPool | AveragePool, x: Value) -> None:
    low.emit(Pooling(op, low.channels_last(x), pixel_epilogue(low)))


def _within_own_windows(op: MaxUnpool, indices: Value) -> bool:
    if not (found := pooling_of(indices)):
        return False
    pooling, source = found
    w = pooling.window
    same_windows = w.size == w.strides == w.spans == op.window.size and not any(map(any, w.pads))
    none_empty = all(o < k for o, k in zip(w.overhang, w.size, strict=True))
    return same_windows and none_empty and source.shape[2:] == op.spatial and (pooling.indices == "flat") == op.flat


@lowers(MaxUnpool)
def unpool(low: Lowering, op: MaxUnpool, x: Value, indices: Value) -> None:
    common = op, low.tensor(x), low.tensor(indices), pixel_epilogue(low)
    needed = None
    if windows_tile(op, x.shape):
        windows = UnpoolWindows(*common)
        if _within_own_windows(op, indices):
            return low.emit(windows)
        strays, needed = low.scratch(I32, (windows.programs(windows.untuned(low.target)),)), low.scratch(I32, (1,))
        low.emit(UnpoolWindows(*common, strays))
        low.emit(AnySet(strays, needed), "look for indices outside their windows")
    shape = low.node.outputs[0].shape
    winners = low.scratch(index_element(x.type.size), (math.prod(shape),))
    for stage in "clear", "scatter", "gather":
        low.emit(UnpoolAnywhere(*common, stage, winners, needed), f"max unpool: {stage}")
