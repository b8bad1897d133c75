"""`weldnn.onnx_backend`, with ONNX's own node cases and its nine light networks."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.formats.onnx import cases
from tests.formats.onnx.models import assert_close, normal, one_node, parse, run_onnxruntime
from weldnn import InputError, ModelError, onnx_backend

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LIGHT_NETWORKS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


def one_for_each_operator():
    """For each way that its cases end."""
    alone = {name: case.model.graph.node for name, case in cases.load().items() if len(case.model.graph.node) == 1}
    return {(nodes[0].op_type, cases.expectation(name, "interpret")): name for name, nodes in alone.items()}.values()


@pytest.mark.parametrize("initials", ["a", "b", "c", "def", "g", "hijkl", "mno", "pq", "r", "s", "tuvwxyz"])
def test_node_cases(device, initials):
    """They are grouped, since collecting them one by one would cost every run of the suite seconds."""
    if chosen := os.environ.get("WELDNN_TEST_ONNX_CASES", "." if device == "cpu" else ""):
        names = [name for name in cases.load() if re.search(chosen, name)]
    elif device == "interpret":
        names = one_for_each_operator()
    else:
        pytest.skip("the cases compile a thousand kernels: run python -m tests.formats.onnx.cases cuda")
    failures = cases.failures([name for name in names if name[0].lower() in initials], device)
    assert not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())


@pytest.mark.parametrize(("kind", "least"), [("cpu", 1200), ("interpret", 1000)])
def test_most_cases_are_held_to_their_answers(kind, least):
    assert [cases.expectation(name, kind) for name in cases.load()].count("pass") >= least
    assert all(name[0].isalpha() for name in cases.load())


@pytest.mark.parametrize("name", LIGHT_NETWORKS.split())
def test_light_network(fast_device, name):
    """Their weights are all equal: classes tie at huge scores and rounding decides the softmax. So compare scores."""
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    last, weights = model.graph.node[-1], {tensor.name for tensor in model.graph.initializer}
    if last.op_type == "Softmax":
        model.graph.output.append(helper.make_empty_tensor_value_info(last.input[0]))
    feeds = {port.name: np.abs(normal(1, 3, 224, 224)) for port in model.graph.input if port.name not in weights}
    results = onnx_backend.run_model(model, feeds, fast_device.upper())
    assert_close(results[-1:], run_onnxruntime(model, feeds)[-1:], 2e-4)
    assert last.op_type != "Softmax" or results[0].sum() == pytest.approx(1)


def test_results_go_by_position_and_by_name():
    model, feeds = one_node("TopK", np.float32([1, 3, 2]), [2], outputs=2)
    for inputs in feeds, [feeds["x0"]], feeds["x0"]:
        results = onnx_backend.prepare(model).run(inputs)
        assert (results[0].tolist(), results["y1"].tolist()) == ([3, 2], [1, 2])
    with pytest.raises(InputError, match="2 arrays were given for the 1 inputs"):
        onnx_backend.run_model(model, [feeds["x0"]] * 2)


def test_run_node_takes_an_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), normal(2, 3, 4)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x])[0].sum(2), 1, rtol=1e-6)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x], opset_version=11)[0].sum((1, 2)), 1, rtol=1e-6)


def test_says_what_it_supports():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
    assert onnx_backend.is_compatible(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    assert not onnx_backend.is_compatible(parse("g (float[2,2] x) => (float y) { y = STFT(x) }"))


def test_a_gpu_names_the_float64_inputs_and_outputs():
    model = parse("g (double[2] x, float[2] fine) => (double[2] y, float[2] z) { y = Neg(x)  z = Neg(fine) }")
    with pytest.raises(ModelError, match=r"^input 'x': float64 is not .*\noutput 'y': float64 is not [\w ]*$"):
        onnx_backend.prepare(model, "interpret")


@pytest.mark.parametrize(
    "text",
    [
        "g (double[n,3] x) => (double[n,3] y) { y = Neg(x) }",
        "g (float[n,3,h,w] x) => (float[n,3,h,w] y) { d = Cast<to=11>(x)  s = Softmax(d)  y = Cast<to=1>(s) }",
        "g (float[4,3] x, int64[1] at) => (float[a,b] y) { d = Cast<to=11>(x) s = ReduceSum(d, at) y = Cast<to=1>(s) }",
    ],
)
def test_float64_behind_free_or_fed_sizes_is_refused_when_loading(text):
    with pytest.raises(ModelError, match="float64 is not supported"):
        onnx_backend.prepare(parse(text), "interpret")


def test_float64_that_kernels_can_compute_loads_with_free_sizes():
    model = parse("g (float[n,3] x) => (float[n,3] y) { d = Cast<to=11>(x)  s = Mul(d, d)  y = Cast<to=1>(s) }")
    assert onnx_backend.run_model(model, np.float32([[1, 2, 3]]), "interpret")[0].tolist() == [[1, 4, 9]]
