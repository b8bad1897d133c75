"""Reading at positions that a tensor holds."""

from weldnn.compiler.lowering import Lowering, lowers
from weldnn.compiler.rules.movement import preferred_order
from weldnn.graph.core import Value
from weldnn.graph.ops.index import Gather
from weldnn.kernels.common.access import Frame
from weldnn.kernels.indexing.gather import Gathering


@lowers(Gather)
def gather(low: Lowering, op: Gather, x: Value, indices: Value) -> None:
    order = preferred_order(low, [x])
    out = low.epilogue(Frame.of(low.node.outputs[0].shape, order), order)
    low.emit(Gathering(op.axis, low.tensor(x), low.tensor(indices), out, op.reason))
