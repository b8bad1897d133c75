"""Attention."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.graph.core import Value
from weldnn.graph.elements import Element
from weldnn.graph.ops.attention import Attention
from weldnn.graph.ops.shape import Reshape, Transpose
from weldnn.kernels.common.access import Frame
from weldnn.kernels.common.tensor import Tensor
from weldnn.kernels.matmul.attention import FusedAttention


def _matrices(low: Lowering, x: Value, element: Element | None = None) -> Tensor:
    if not x.constant and all(len(modes) <= 1 for modes in low.tensor(x).layout.axes[-2:]):
        return low.tensor(x)
    return low.arranged(x, range(x.rank), element)


def _order(low: Lowering, result: Value) -> tuple[int, ...]:
    """The order that the transposition after it would give, so that merging the heads leaves a dense tensor."""
    rank, reader = result.rank, low.users[result][0]
    if reader and isinstance(reader.op, Reshape) and reader.op.shape[-3:] == result.shape[-3:]:
        reader = low.users[reader.outputs[0]][0]
    if reader and isinstance(reader.op, Transpose) and reader.op.order[-1] == len(reader.op.order) - 1:
        extra = rank - len(reader.op.order)  # Leading axes that the reshape merged stay together.
        merged = [range(extra + 1) if axis == 0 else [axis + extra] for axis in reader.op.order]
        if extra >= 0:
            return tuple(axis for axes in merged for axis in axes)
    return tuple(range(rank))


@lowers(Attention)
def attention(low: Lowering, op: Attention, q: Value, k: Value, v: Value, bias: Value | None = None) -> None:
    element, result = low.multiplied_in(), low.node.outputs[0]
    queries, keys, values = (_matrices(low, x, element) for x in (q, k, v))
    added = _matrices(low, bias) if bias else None
    out = low.epilogue(Frame.of(result.shape, tuple(range(result.rank))), _order(low, result))
    low.emit(FusedAttention(op, queries, keys, values, added, out, element))
