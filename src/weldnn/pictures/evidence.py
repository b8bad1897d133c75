"""How sure a reading of a model's outputs is, and what its last operators show."""

from collections.abc import Mapping
from enum import IntEnum

from weldnn.graph.core import Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.fused import PRODUCTS
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.pool import AveragePool
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.ops.reduce import Reduce, Softmax
from weldnn.graph.ops.resample import Interpolate, Take
from weldnn.graph.ops.shape import Concat, Transpose, View


class Evidence(IntEnum):
    UNFIT = 0
    POSSIBLE = 1
    """It fits, but is taken only if the caller asks for it."""
    SHAPES = 2
    STEPS = 3
    """The last operators, or the outputs' names."""
    METADATA = 4


def likeliest(readings: Mapping[str, Evidence]) -> list[str]:
    """Those with the best evidence, if any has some."""
    best = max([*readings.values(), Evidence.SHAPES])
    return [name for name, evidence in readings.items() if evidence == best]


def origin(value: Value, *through: type) -> Value:
    """The typed value that this one is, whatever has reshaped or rounded it since."""
    while value.node and isinstance(value.node.op, (View, Cast, Quantize, Dequantize, *through)):
        value = value.node.inputs[0]
    return value


def last_step(value: Value, *through: type) -> Op | None:
    return node.op if (node := origin(value, *through).node) else None


def last_steps(value: Value) -> list[Op]:
    return [node.op for node in last_nodes(value)]


def last_nodes(value: Value) -> list[Node]:
    """From the last layers with weights on, those included."""
    waiting, nodes = [value], dict[Node, None]()
    while waiting:
        if (node := waiting.pop().node) and node not in nodes:
            nodes[node] = None
            waiting += () if isinstance(node.op, PRODUCTS) else node.inputs
    return list(nodes)


def adds_input(value: Value) -> bool:
    """Whether it is the model's input with something added or taken away, and perhaps clipped."""
    if not (node := origin(value).node):
        return False
    free = [x for x in node.inputs if not x.constant]
    if node.op in (Map("min"), Map("max")) and len(free) == 1:
        return adds_input(free[0])
    return node.op in (Map("add"), Map("sub")) and len(free) == 2 and any(not origin(x).node for x in free)


def parts(value: Value, axis: int) -> list[tuple[int, Value]]:
    """The values that were joined along an axis to make this one, each with its length there."""
    node = value.node
    if node and isinstance(node.op, Transpose):
        return parts(node.inputs[0], node.op.order[axis])
    if node and (node.op == Concat(axis) or isinstance(node.op, Cast | Quantize | Dequantize)):
        return [part for x in node.inputs[: None if node.op == Concat(axis) else 1] for part in parts(x, axis)]
    return [(value.shape[axis], value)]


def gives_probabilities(value: Value) -> bool:
    """Whether it ends in a sigmoid or a softmax, spelled out or not, or in what keeps their range."""
    if not (node := origin(value, AveragePool, Interpolate, Take).node):
        return False
    op, free = node.op, [x for x in node.inputs if not x.constant]
    if op == Map("div") and last_step(node.inputs[0]) == Map("exp"):
        return isinstance(last_step(node.inputs[1]), Reduce)
    if op == Map("exp"):
        return isinstance(last_step(free[0]), Softmax)
    if op == Map("mul") and len(free) == 1:
        return all((x.constant.array == 1).all() for x in node.inputs if x.constant) and gives_probabilities(free[0])
    if (
        isinstance(op, Concat)
        or op in (Map("min"), Map("max"))
        or (isinstance(op, Reduce) and op.kind in ("mean", "max"))
    ):
        return all(map(gives_probabilities, free))
    return op == Map("sigmoid") or (isinstance(op, Softmax) and not op.log)
