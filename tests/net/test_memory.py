"""Graphs are no cycles, so weights go with the last reference to them, and the collector is left alone."""

import copy
import gc
import pickle

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg
from tests.formats.onnx.models import parse
from weldnn.graph.constant import Constant
from weldnn.graph.core import Node, Value


def built():
    b = weldnn.Builder()
    x = b.input("x", (1, 3, 8, 8))
    return b.build(b.softmax(b.activation(b.conv(x, np.ones((4, 3, 3, 3), np.float32), np.arange(4.0)), "swish") * 2))


MODELS = {
    "built": lambda: (built(),),
    "onnx": lambda: (parse("g (float[1,3,8,8] x) => (int64[4,n] y) { r = Relu(x)  y = NonZero(r) }"),),
    "darknet": lambda: (cfg("[convolutional] filters=4 size=3 activation=mish", height=8, width=8), "random"),
    "caffe": lambda: (
        b'input: "x" input_shape { dim: [1, 3, 8, 8] } layer { name: "y" type: "Convolution" bottom: "x" top: "y" '
        b"convolution_param { num_output: 4 kernel_size: 3 } }",
        "random",
    ),
}


def parts_of_graphs():
    return sum(type(one) in (Constant, Node, Value) for one in gc.get_objects())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("closes", [True, False])
def test_nothing_of_a_network_waits_for_the_collector(name, closes, device, monkeypatch):
    gc.collect()
    gc.disable()
    try:
        with monkeypatch.context() as patch:
            for function in "collect", "disable", "enable":
                patch.setattr(gc, function, pytest.fail)
            before, net = parts_of_graphs(), weldnn.load(*MODELS[name](), device=device)
            net.run(np.ones((1, 3, 8, 8), np.float32))
            assert parts_of_graphs() > before
            if closes:
                net.close()
            else:
                del net
            assert parts_of_graphs() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_built_graph_can_be_copied_and_sent_to_another_process(duplicate):
    graph, x = duplicate(built()), np.ones((1, 3, 8, 8), np.float32)
    assert all(value.node is node for node in graph.nodes for value in node.outputs)
    expected = weldnn.load(built(), device="cpu").run(x)
    np.testing.assert_equal(weldnn.load(graph, device="cpu").run(x), expected)
