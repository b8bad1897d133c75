"""Ranking, suppressing boxes and cutting them out of maps."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.pooling import pixel_epilogue
from weldnn.graph.core import Value
from weldnn.graph.elements import FP32, I32, index_element
from weldnn.graph.ops.detection import Suppress, TopK
from weldnn.graph.ops.index import TruePositions
from weldnn.graph.ops.regions import CropAndResize, FromBoxes, RoiAlign, RoiPool
from weldnn.kernels.common.access import Epilogue, Frame, Reader
from weldnn.kernels.common.call import cdiv, power_of_two
from weldnn.kernels.detection.compaction import BLOCK, Compact, Tally
from weldnn.kernels.detection.nms import Suppression
from weldnn.kernels.detection.nms_bitmask import LENGTHS, CompareBoxes, SettleBoxes, bits_shape
from weldnn.kernels.detection.roi import RoiCrop
from weldnn.kernels.detection.top_k import GROUP, RUN, MergeRuns, Runs, SortRuns, key_element

_MOST_ROWS_AT_ONCE = 64


@lowers(TopK)
def top_k(low: Lowering, op: TopK, x: Value) -> None:
    order = (*(axis for axis in range(x.rank) if axis != op.axis), op.axis)
    source, length = Reader(low.tensor(x), Frame.of(x.shape, order)), x.shape[op.axis]

    def result(span: int) -> Runs | Epilogue:
        if span >= length:
            return low.epilogue(Frame.of(low.node.outputs[0].shape, order), range(x.rank))
        shape = source.frame.height, cdiv(length, span), min(op.k, span)
        keys = low.scratch(key_element(source.tensor.element), shape)
        return Runs(keys, low.scratch(index_element(length), shape), span)

    span = min(RUN, power_of_two(length))
    runs = result(span)
    low.emit(SortRuns(source, op.k, runs, span, op.largest))
    while isinstance(runs, Runs):
        merged = result(runs.span * GROUP)
        low.emit(MergeRuns(source, op.k, merged, runs), f"{op}: merge")
        runs = merged


@lowers(Suppress)
def suppress(low: Lowering, op: Suppress, boxes: Value, candidates: Value) -> None:
    order = tuple(range(candidates.rank))
    dense = low.arranged(boxes, range(boxes.rank), FP32)
    mask, out = low.tensor(candidates), low.epilogue(Frame.of(candidates.shape, order), order)
    # Many rows fill the GPU by themselves, and then comparing all pairs would be mostly waste.
    if op.eta == 1 and out.frame.width in LENGTHS and out.frame.height <= _MOST_ROWS_AT_ONCE:
        bits = low.scratch(I32, bits_shape(out.frame.height, out.frame.width))
        low.emit(CompareBoxes(dense, op.overlap, bits), "compare boxes")
        low.emit(SettleBoxes(bits, mask, op.limit, out))
    else:
        low.emit(Suppression(op, dense, mask, out))


@lowers(TruePositions, epilogue=False)
def true_positions(low: Lowering, op: TruePositions, mask: Value) -> None:
    source, tallies = low.simple(mask), low.scratch(I32, (cdiv(mask.shape[0], BLOCK),))
    low.emit(Tally(source, tallies), "count a mask")
    low.emit(Compact(source, tallies, *(low.output(value) for value in low.node.outputs)))


@lowers(RoiPool, RoiAlign, CropAndResize)
def cut(low: Lowering, op: FromBoxes, x: Value, boxes: Value) -> None:
    low.emit(RoiCrop(op, low.channels_last(x), low.arranged(boxes, range(2), FP32), pixel_epilogue(low)))
