"""A session's first run plans for inputs of other sizes."""

import numpy as np
import onnx
import pytest

from tests.formats.onnx.models import assert_close, normal, parse, run
from weldnn import OutOfMemoryError, onnxruntime
from weldnn.devices.cuda import CudaDevice
from weldnn.net import ladder
from weldnn.onnxruntime.capi.onnxruntime_pybind11_state import Fail
from weldnn.toolchain import build

GATED = """g (float[n,8,2,w] x) => (y, mean) <float[4] up = {1, 1, 1, 2}> {
    c = Conv<pads = [1, 1, 1, 1], strides = [1, 2]>(x, k)  mean = GlobalAveragePool(c)  gate = Sigmoid(mean)
    gated = Mul(c, gate)  large = Resize(gated, , up)  y = Add(large, x) }"""


@pytest.fixture(autouse=True)
def short_rungs(monkeypatch):
    """The stand-in interprets every element of the padding."""
    monkeypatch.setattr(ladder, "_SMALL", 4096)
    monkeypatch.setattr(ladder, "_SLIGHT", 1024)
    monkeypatch.setattr(ladder, "_BATCH", 3)


@pytest.fixture
def plans(monkeypatch):
    """The input shapes of each plan that is made."""
    made, load = [], CudaDevice.load

    def noted(*given):
        program = load(*given)
        made.append(program.plan.inputs[0].shape)
        return program

    monkeypatch.setattr(CudaDevice, "load", noted)
    return made


def gated():
    model = parse(GATED)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, 8, 3, 3) / 8, "k"))
    return model


def check(session, model, **feeds):
    assert_close(results := session.run(None, feeds), run(model, feeds))
    return results


def test_later_sizes_plan_and_compile_nothing(gpu, plans, monkeypatch):
    model, compiled, pack = gated(), [], build._packed
    session = onnxruntime.InferenceSession(model.SerializeToString())
    check(session, model, x=normal(2, 8, 2, 10))
    assert plans == [(3, 8, 2, 80), (3, 8, 2, 40), (3, 8, 2, 20), (2, 8, 2, 10)]
    monkeypatch.setattr(build, "_packed", lambda binary: compiled.append(binary) or pack(binary))
    before = check(session, model, x=normal(1, 8, 2, 6))
    session.run(None, {"x": np.full((3, 8, 2, 20), np.nan, np.float32)})  # It stays in the padding.
    assert_close(check(session, model, x=normal(1, 8, 2, 6)), before, 0)
    check(session, model, x=normal(3, 8, 2, 34))
    with pytest.raises(Fail, match=r"cannot run on input 'x' of shape \(1, 8, 2, 7\).*do not broadcast"):
        session.run(None, {"x": normal(1, 8, 2, 7)})
    assert len(plans) == 4 and not compiled


def test_a_size_beyond_the_rungs_adds_one(stand_in, plans):
    session = onnxruntime.InferenceSession((model := gated()).SerializeToString())
    for shape in (2, 8, 2, 10), (4, 8, 2, 6), (3, 8, 2, 90), (4, 8, 2, 8), (0, 8, 2, 8):
        check(session, model, x=normal(*shape))
    assert plans[4:] == [(4, 8, 2, 10), (4, 8, 2, 160), (0, 8, 2, 8)]


def test_a_rung_that_does_not_fit_gives_way_to_an_exact_plan(stand_in, plans, monkeypatch):
    session, prepare = onnxruntime.InferenceSession((model := gated()).SerializeToString()), CudaDevice.prepare

    def bounded(device, graph, tune):
        if len(graph.inputs) > 1:
            raise OutOfMemoryError("full")
        return prepare(device, graph, tune)

    monkeypatch.setattr(CudaDevice, "prepare", bounded)
    for shape in (2, 8, 2, 10), (4, 8, 2, 6):
        check(session, model, x=normal(*shape))
    assert plans[4:] == [(4, 8, 2, 6)]


def test_inputs_whose_sizes_part_take_an_exact_plan(stand_in, plans):
    model = parse("g (float[1,w] a, float[1,w] b) => (y) { sum = Add(a, b)  y = Softmax(sum) }")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for a, b in (6, 6), (9, 9), (9, 1):
        check(session, model, b=normal(1, b, seed=1), a=normal(1, a))
    assert plans == [(1, 48), (1, 6), (1, 9)]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("g (float[n,6] x) => (y) { y = Relu(x) }", "0"),
        ("g (float[n,w] x) => (y) <float[2] by = {1, 1.5}> { y = Resize(x, , by) }", "0"),
        ("g (float[n,w] x) => (y) { y = Relu(x) }", "1"),
    ],
    ids=["only the batch is free", "no rule", "asked for"],
)
def test_exact_plans(stand_in, plans, text, entry):
    model, options = parse(text), onnxruntime.SessionOptions()
    options.add_session_config_entry("weldnn.exact_plans", entry)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for batch in 3, 2:
        check(session, model, x=normal(batch, 6))
    assert plans == [(3, 6), (2, 6)]
