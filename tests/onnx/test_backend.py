"""`weldnn.onnx_backend`, with ONNX's own node cases and its nine light networks."""

import os
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.onnx import expected
from tests.onnx.models import assert_close, normal, one_node, parse, run_onnxruntime
from weldnn import InputError, ModelError, onnx_backend

VERSION = tuple(map(int, onnx.__version__.split(".")[:2]))
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
LIGHT_NETWORKS = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512"


@pytest.fixture(scope="module")
def cases():
    """By name. They take seconds to generate, so they are grouped into a few tests instead of collected one by one."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def _check_answers(name, case, device):
    prepared = onnx_backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for result, wanted in zip(prepared.run(_arrays(inputs)), _arrays(outputs), strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                atol = 2 * np.finfo(wanted.dtype).eps if expected.ROUNDED.fullmatch(name) else case.atol
                np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=atol)
            else:
                np.testing.assert_array_equal(result, wanted)


def _is_disputed(name):
    return name in expected.DISPUTED and expected.DISPUTED[name](VERSION)


def _check(name, case, device):
    if error := expected.refusal(name, case.model):
        with pytest.raises(ModelError, match=error):
            onnx_backend.prepare(case.model, device)
    elif _is_disputed(name):
        with pytest.raises(AssertionError):
            _check_answers(name, case, device)
        feeds = dict(zip((port.name for port in case.model.graph.input), _arrays(case.data_sets[0][0]), strict=True))
        assert_close(onnx_backend.run_model(case.model, feeds, device), run_onnxruntime(case.model, feeds))
    else:
        _check_answers(name, case, device)


@pytest.mark.parametrize("initials", ["a", "b", "c", "def", "g", "hijkl", "mno", "pq", "r", "s", "tuvwxyz"])
def test_node_cases(request, fast_device, initials):
    chosen = os.environ.get("WELDNN_TEST_ONNX_CASES", "." if fast_device == "cpu" else "")
    if not chosen:
        pytest.skip("the cases compile a thousand kernels: set WELDNN_TEST_ONNX_CASES to a pattern, such as '.'")
    failures = []
    for name, case in request.getfixturevalue("cases").items():
        if name[0].lower() in initials and re.search(chosen, name):
            try:
                _check(name, case, fast_device.upper())
            except (Exception, pytest.fail.Exception) as error:
                failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_at_least_1200_cases_are_held_to_their_answers(cases):
    lenient = [
        n for n, c in cases.items() if expected.refusal(n, c.model) or _is_disputed(n) or expected.ROUNDED.match(n)
    ]
    assert len(cases) - len(lenient) >= 1200
    assert all(name[0].isalpha() for name in cases)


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
    assert not onnx_backend.is_compatible(parse("g (float[2,2] x) => (float y) { y = Det(x) }"))
