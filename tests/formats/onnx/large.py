"""ONNX models of any number of nodes, in the forms that have made planners slow or overflowed their stack."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FORMS = {}


class Draft:
    def __init__(self):
        self.nodes = []

    def __call__(self, op_type, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]


def form(draw):
    def make(nodes):
        draft = Draft()
        y = draw(draft, "x", nodes)
        weights = {"w": np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1), "c": np.ones((8, 1, 1), np.float32)}
        graph = helper.make_graph(
            draft.nodes,
            draw.__name__,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 8, 4, 4))],
            [helper.make_empty_tensor_value_info(y)],
            [numpy_helper.from_array(array, name) for name, array in weights.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    FORMS[draw.__name__] = make
    return make


@form
def convolutions(add, x, nodes):
    for _ in range(nodes // 2):
        x = add("Relu", add("Conv", x, "w"))
    return x


@form
def scales_and_shifts(add, x, nodes):
    for _ in range(nodes // 2):
        x = add("Add", x, "c")
    for _ in range(nodes // 2):
        x = add("Mul", x, "c")
    return x


@form
def scales_after_a_convolution(add, x, nodes):
    x = add("Conv", x, "w")
    for _ in range(nodes // 2):
        x = add("Add", add("Mul", x, "c"), "c")
    return x


@form
def views(add, x, nodes):
    x = add("Conv", x, "w")
    for _ in range(nodes):
        x = add("Transpose", x, perm=(0, 1, 3, 2))
    return x


@form
def residuals(add, x, nodes):
    for _ in range(nodes // 4):
        x = add("Add", x, add("Conv", add("Relu", add("Conv", x, "w")), "w"))
    return x


@form
def wide_concat(add, x, nodes):
    x = add("Conv", x, "w")
    return add("GlobalMaxPool", add("Concat", *(add("Conv", x, "w") for _ in range(nodes)), axis=1))


@form
def nested_concats(add, x, nodes):
    whole = x
    for _ in range(nodes // 2):
        whole = add("Concat", whole, add("Conv", x, "w"), axis=1)
    return add("GlobalMaxPool", whole)


@form
def long_skips(add, x, nodes):
    skips = [x]
    for _ in range(nodes // 3):
        skips.append(add("Conv", skips[-1], "w"))
    x = skips.pop()
    while skips:
        x = add("Add", add("Conv", x, "w"), skips.pop())
    return x
