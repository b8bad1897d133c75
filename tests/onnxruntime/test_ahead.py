"""A session's first run compiles what other sizes will need."""

import numpy as np
import onnx

from tests.formats.onnx.models import normal, parse
from weldnn import formats, onnxruntime
from weldnn.net import ahead
from weldnn.toolchain import build

GATED = """g (float[n,8,2,w] x) => (float[n,8,2,w] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, k)  mean = GlobalAveragePool(c)  gate = Sigmoid(mean)  y = Mul(c, gate) }"""


def test_no_later_size_compiles_a_kernel(stand_in, monkeypatch):
    model, compiled, pack = parse(GATED), [], build._packed
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, 8, 3, 3), "k"))
    monkeypatch.setattr(build, "_packed", lambda binary: compiled.append(binary) or pack(binary))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    session.run(None, {"x": normal(2, 8, 2, 20)})
    first, net = len(compiled), session._net(frozenset())
    for shape in (1, 8, 2, 21), (3, 8, 2, 30), (2, 8, 2, 47), (4, 8, 2, 16):
        with net._turns.running:
            net._programs.find({"x": np.empty(shape)})
    assert len(compiled) == first > 3

    traced, specialize = [], ahead.specialize
    monkeypatch.setattr(ahead, "specialize", lambda *given: traced.append(given) or specialize(*given))
    onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": normal(2, 8, 2, 20)})
    assert len(traced) == 1  # Its kernels are cached, so no other size is looked at.


def test_only_sizes_that_the_model_takes_are_tried():
    text = """g (float[1,1,h,w] x) => (float[1,1,h,w] y) <float[4] up = {1, 1, 1, 8}, float[4,1] rows = {1, 2, 3, 4}> {
        small = MaxPool<kernel_shape = [1, 8], strides = [1, 8]>(x)  large = Resize(small, , up)
        both = Add(x, large)  y = Mul(both, rows) }"""
    shapes = [graph.inputs["x"].shape for graph in ahead.nearby(formats.read(parse(text)), {"x": (1, 1, 4, 64)})]
    assert {shape[2] for shape in shapes} == {4} and len(set(shapes)) > 8
    assert not list(ahead.nearby(formats.read(parse("g (float[n,2] x) => (y) { y = Relu(x) }")), {"x": (1, 2)}))
