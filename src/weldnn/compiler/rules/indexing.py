"""Scatters and running sums."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.movement import preferred_order
from weldnn.graph.core import Value
from weldnn.graph.ops.index import CumSum, SortedScatter
from weldnn.kernels.common.access import Frame, Reader
from weldnn.kernels.indexing.scatter import Scattering
from weldnn.kernels.reduction.scan import RunningSum


@lowers(SortedScatter)
def scatter(low: Lowering, op: SortedScatter, x: Value, indices: Value, sources: Value, updates: Value) -> None:
    order = preferred_order(low, [x])
    split = order.index(op.axis) + 1
    out = low.epilogue(Frame(x.shape, order[:split], order[split:]), order)
    low.emit(Scattering(op, low.tensor(x), low.tensor(indices), low.tensor(sources), low.tensor(updates), out))


@lowers(CumSum)
def running_sum(low: Lowering, op: CumSum, x: Value) -> None:
    source = low.tensor(x)
    order = source.layout.order
    frame = Frame(x.shape, tuple(axis for axis in order if axis != op.axis), (op.axis,))
    low.emit(RunningSum(Reader(source, frame), low.epilogue(frame, order)))
