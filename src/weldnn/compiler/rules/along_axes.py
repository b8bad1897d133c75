"""Reductions, softmax and normalisation."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.graph.core import Value
from weldnn.graph.elements import FP32
from weldnn.graph.ops.conv import MatMul
from weldnn.graph.ops.fused import Moments, anchor_of
from weldnn.graph.ops.reduce import Normalize, NormalizingFactor, Reduce, Softmax, SoftmaxMean
from weldnn.kernels.common.access import Epilogue, Frame, Reader
from weldnn.kernels.reduction.reduce import Reduction
from weldnn.kernels.reduction.rowwise import RowStatistic, Rowwise


def _groups(low: Lowering, x: Value, axes: tuple[int, ...]) -> tuple[Reader, tuple[int, ...]]:
    """x with a row for each group, following its own order of axes."""
    tensor = low.tensor(x)
    order = tensor.layout.order
    kept, reduced = (tuple(axis for axis in order if (axis in axes) == wanted) for wanted in (False, True))
    return Reader(tensor, Frame(x.shape, kept, reduced)), order


def _one_for_each(low: Lowering, groups: Frame) -> Epilogue:
    return low.epilogue(Frame(low.node.outputs[0].shape, groups.rows, ()), groups.columns + groups.rows)


@lowers(Reduce, Moments)
def reduce(low: Lowering, op: Reduce | Moments, x: Value) -> None:
    reader, _ = _groups(low, x, op.axes if isinstance(op, Reduce) else op.of.axes)
    low.emit(Reduction(op.kind if isinstance(op, Reduce) else op.of, reader, _one_for_each(low, reader.frame)))


@lowers(SoftmaxMean)
def softmax_mean(low: Lowering, op: SoftmaxMean, x: Value, bins: Value) -> None:
    reader, _ = _groups(low, x, op.axes)
    table = Reader(low.arranged(bins, range(bins.rank), FP32), reader.frame)
    low.emit(RowStatistic(reader, table, _one_for_each(low, reader.frame)))


@lowers(NormalizingFactor)
def normalizing_factor(low: Lowering, op: NormalizingFactor, x: Value) -> None:
    reader, _ = _groups(low, x, op.of.axes)
    low.emit(RowStatistic(reader, op.of, _one_for_each(low, reader.frame)))


@lowers(Softmax, Normalize)
def rowwise(low: Lowering, op: Softmax | Normalize, x: Value) -> None:
    reader, order = _groups(low, x, op.axes)
    if any(user and isinstance(anchor_of(user)[0], MatMul) for user in low.users[low.node.outputs[0]]):
        order = tuple(range(x.rank)) if order[-1] == x.rank - 1 else order  # A dense layer needs evenly spaced rows.
    low.emit(Rowwise(op, reader, low.epilogue(reader.frame, order)))
