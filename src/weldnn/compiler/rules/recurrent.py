"""RNN, GRU and LSTM."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.graph.core import Value
from weldnn.graph.ops.recurrent import Recurrent
from weldnn.kernels.common.call import cdiv
from weldnn.kernels.common.layout import Layout
from weldnn.kernels.recurrent.cells import Recurrence


@lowers(Recurrent, epilogue=False)
def recurrent(low: Lowering, op: Recurrent, weights: Value, *others: Value) -> None:
    element = low.multiplied_in()
    matrix = low.arranged(weights, (0, 2, 1), element, cdiv(weights.shape[1], 16) * 16)
    shares, *optional = (low.arranged(value, range(value.rank)) for value in others)
    placed = [low.output(value) for value in low.node.outputs]
    dense = [y if y.layout.axes == Layout.dense(y.shape).axes else low.scratch(y.element, y.shape) for y in placed]
    low.emit(Recurrence(op, matrix, shares, dict(zip(op.optional, optional, strict=True)), tuple(dense), element))
    for source, target in zip(dense, placed, strict=True):
        low.copy(source, target)
