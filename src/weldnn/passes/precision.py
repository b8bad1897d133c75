"""Which type each tensor is stored in, and each product is computed in."""

from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.elements import ELEMENTS, FP32, I32, TF32
from weldnn.graph.op import Primitive
from weldnn.graph.ops.fused import PRODUCTS, Fused, anchor_of
from weldnn.graph.ops.pool import MaxPool, MaxUnpool
from weldnn.graph.ops.reduce import Reduce, SoftmaxMean
from weldnn.graph.ops.shape import Concat, View
from weldnn.graph.options import Options
from weldnn.graph.types import FLOAT16, FLOAT32, INT64


def choose_precision(graph: Graph, options: Options) -> Graph:
    """Sets `element` on a fused graph's values and products, where that is not their own type.

    A float32 tensor is narrowed only if it fits, and is on its way to a product. So what follows the last one, such as
    the decoding of boxes, stays in float32, and so do statistics, coordinates and whatever is kept by name.
    """
    narrow, users, kept = ELEMENTS[options.float_precision], graph.users(), set[Value]()
    for node in graph.nodes:
        op, inputs = anchor_of(node)
        is_named = not options.keep_fp32.isdisjoint(node.names)
        if is_named or not kept.isdisjoint(_passed_on(node)):
            kept.update(node.outputs)
        if isinstance(op, PRODUCTS) and inputs[0].dtype == FLOAT32 and not is_named and kept.isdisjoint(inputs):
            node.element = narrow
        node.approx = narrow.is_half

    multiplied, upstream, exact = set[Value](), set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        op, inputs = anchor_of(node)
        for value in node.outputs:
            if value.dtype == INT64 and _only_unpooled(value, users[value]):
                value.element = I32
            elif value.dtype == FLOAT16 and not value.fits_half:
                value.element = FP32
            elif value.dtype == FLOAT32 and value in upstream and value not in kept and value not in exact:
                suits = narrow.is_half and value.fits_half and (value in multiplied or not isinstance(op, Reduce))
                value.element = narrow if suits or (narrow is TF32 and value in multiplied) else None
        positions = op.exact_inputs if isinstance(op, Primitive) else ()
        # Coordinates also give the weights of an interpolation, and by that way they are upstream of products.
        exact.update(inputs[index] for index in positions if index < len(inputs))
        if not exact.isdisjoint(node.outputs):
            exact.update(_passed_on(node))
        if isinstance(op, PRODUCTS) or (isinstance(op, View | Concat) and node.outputs[0] in multiplied):
            multiplied.update(inputs)
            upstream.update(inputs)
        if isinstance(op, SoftmaxMean) or not upstream.isdisjoint(node.outputs):  # The model has it as a product.
            upstream.update(value for index, value in enumerate(node.inputs) if index not in positions)
    return graph


def _passed_on(node: Node) -> tuple[Value, ...]:
    op, inputs = anchor_of(node)
    return node.inputs[len(inputs) :] if isinstance(op, PRODUCTS) else node.inputs


def _only_unpooled(value: Value, users: list[Node | None]) -> bool:
    """Whether these are a pooling's own indices, and only unpooling reads them."""
    readers, pooling = (anchor_of(user) if user else (None, ()) for user in users), pooling_of(value)
    unpooled = all(isinstance(op, MaxUnpool) and inputs[1] is value for op, inputs in readers)
    return unpooled and pooling is not None and pooling[1].type.size < 1 << 31


def pooling_of(indices: Value) -> tuple[MaxPool, Value] | None:
    """The pooling that gave these indices just as they are, and its input."""
    node = indices.node
    if node and isinstance(node.op, Fused) and isinstance(node.op.anchor, MaxPool):
        is_second_output = node.op.anchor.indices and node.op.results[node.outputs.index(indices)] == 1
        return (node.op.anchor, node.inputs[0]) if is_second_output else None
    return None
