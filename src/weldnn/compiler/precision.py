"""Which type each tensor is stored in, and each product is computed in."""

from weldnn.compiler.backend import Options
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op, Primitive
from weldnn.graph.ops.fused import PRODUCTS, Fused
from weldnn.graph.ops.pool import MaxPool, MaxUnpool
from weldnn.graph.ops.reduce import Reduce
from weldnn.graph.ops.shape import Concat, View
from weldnn.graph.types import FLOAT16, FLOAT32, INT64
from weldnn.kernels.common.tensor import element_of


def anchor_of(node: Node) -> tuple[Op | None, tuple[Value, ...]]:
    """A node's operator without its epilogue, and that operator's inputs."""
    if isinstance(node.op, Fused):
        return node.op.anchor, node.inputs[: node.op.arity]
    return node.op, node.inputs


class Precision:
    """A float32 tensor is narrowed only if it fits, and is on its way to a product. So what follows the last one, such
    as the decoding of boxes, stays in float32, and so do statistics, coordinates and whatever is kept by name."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._narrow = options.precision
        self._users = graph.users()
        self._kept_nodes = {node for node in graph.nodes if not options.keep_fp32.isdisjoint(node.names)}
        self._kept: set[Value] = set()
        for node in graph.nodes if self._kept_nodes else ():
            op, inputs = anchor_of(node)
            passed_on = node.inputs[len(inputs) :] if isinstance(op, PRODUCTS) else node.inputs
            if node in self._kept_nodes or not self._kept.isdisjoint(passed_on):
                self._kept.update(node.outputs)

        self._multiplied: set[Value] = set()
        self._upstream: set[Value] = set()
        self._exact: set[Value] = set()
        for node in reversed(graph.nodes):
            op, inputs = anchor_of(node)
            exact = op.exact_inputs if isinstance(op, Primitive) else ()
            # Coordinates also give the weights of an interpolation, and by that way they are upstream of products.
            self._exact.update(inputs[index] for index in exact if index < len(inputs))
            if not self._exact.isdisjoint(node.outputs):
                self._exact.update(node.inputs[len(inputs) :] if isinstance(op, PRODUCTS) else node.inputs)
            if isinstance(op, PRODUCTS) or (isinstance(op, View | Concat) and node.outputs[0] in self._multiplied):
                self._multiplied.update(inputs)
                self._upstream.update(inputs)
            if not self._upstream.isdisjoint(node.outputs):
                self._upstream.update(value for index, value in enumerate(node.inputs) if index not in exact)

    def stored(self, value: Value) -> str:
        readers = [anchor_of(user) if user else (None, ()) for user in self._users[value]]
        if value.dtype == INT64 and self._pooled_indices(value, readers):
            return "i32"
        if value.dtype == FLOAT16 and not value.fits_half:
            return "fp32"
        if value.dtype != FLOAT32 or value in self._kept or value in self._exact or value not in self._upstream:
            return element_of(value.dtype)
        if self._narrow == "tf32":
            return "tf32" if value in self._multiplied else "fp32"
        is_statistic = value.node and isinstance(anchor_of(value.node)[0], Reduce) and value not in self._multiplied
        return self._narrow if value.fits_half and not is_statistic else "fp32"

    def product(self, node: Node) -> str:
        inputs = anchor_of(node)[1]
        if inputs[0].dtype != FLOAT32:
            return element_of(inputs[0].dtype)
        return "fp32" if node in self._kept_nodes or not self._kept.isdisjoint(inputs) else self._narrow

    @staticmethod
    def _pooled_indices(value: Value, readers: list[tuple[Op | None, tuple[Value, ...]]]) -> bool:
        """Whether these are a pooling's own indices, and only unpooling reads them."""
        pooling = pooling_of(value)
        unpooled = all(isinstance(op, MaxUnpool) and inputs[1] is value for op, inputs in readers)
        return unpooled and pooling is not None and pooling[1].type.size < 1 << 31


def pooling_of(indices: Value) -> tuple[MaxPool, Value] | None:
    """The pooling that gave these indices just as they are, and its input."""
    node = indices.node
    if node and isinstance(node.op, Fused) and isinstance(node.op.anchor, MaxPool):
        is_second_output = node.op.anchor.indices and node.op.results[node.outputs.index(indices)] == 1
        return (node.op.anchor, node.inputs[0]) if is_second_output else None
    return None
