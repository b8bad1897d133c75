"""The kernels in every type that an operator allows. ONNX's node cases are nearly all float32, so they are retyped."""

import os
import re

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.formats.onnx import cases, expected
from tests.formats.onnx.models import assert_close, one_node, run
from tests.harness import Case
from tests.toolchain.test_compile import compile_all
from weldnn import ModelError, WeldnnError
from weldnn.graph.scalar import FUNCTIONS
from weldnn.kernels.common.scalar import ONLY_FLOAT32

SAMPLE = "^(einsum|cumsum|reduce_log_sum_exp|gemm|pow|shrink)"
"""The first three have few cases but in float64, which a GPU refuses. The others take integers through float64."""

# Interpolated integers would be stored in float64. Neither bools nor mixed floats have a meaning on any device.
LEFT_OUT = {"bool": "resize", "int32": "resize", "int64": "resize", "uint64": "resize", "float16": "attention"}


def retyped(case, dtype):
    """The case's node and its feeds, with every input that shares the first one's type in this type, or None."""
    (node,), opset = case.model.graph.node, case.model.opset_import[0].version
    schema, code = onnx.defs.get_schema(node.op_type, opset), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    kinds = {x: schema.inputs[min(i, len(schema.inputs) - 1)] for i, x in enumerate(node.input) if x}
    data = kinds[node.input[node.op_type == "Where"]]
    if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" not in data.types:
        return None
    feeds = dict(zip((x.name for x in case.model.graph.input), cases.arrays(case.data_sets[0][0]), strict=True))
    for name in (name for name, kind in kinds.items() if kind.type_str == data.type_str):
        x = feeds[name]
        if x.dtype.kind == "f" and np.dtype(dtype).kind != "f":
            # Shrink casts a float back to its input's type, which is undefined for the values next to 2**64.
            least = 0 if (node.op_type, dtype) == ("Shrink", "uint64") else -100
            x = np.nan_to_num(x * 3).clip(least, 100).astype(np.int64)
        with np.errstate(over="ignore"):
            feeds[name] = np.asarray(x).astype(dtype)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "retyped", inputs, outputs)
    return helper.make_model(graph, opset_imports=case.model.opset_import), feeds


def each(pattern):
    """The last case of each operator and number of inputs."""
    chosen = {}
    for name, case in cases.load().items():
        nodes = case.model.graph.node
        refused = expected.refusal(name, case.model) or expected.FLOAT64_INSIDE.fullmatch(name)
        mixed = re.fullmatch("attention.*(float|fp)16.*", name)  # Its values have a type apart from its queries'.
        tensors = all(port.type.HasField("tensor_type") for port in (*case.model.graph.input, *case.model.graph.output))
        if len(nodes) == 1 and nodes[0].input and re.search(pattern, name) and not refused and not mixed and tensors:
            chosen[nodes[0].op_type, len(nodes[0].input)] = name
    return chosen.values()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bool", "int8", "uint8", "int32", "int64", "uint64"])
def test_kernels_agree_with_the_cpu(kernel_device, dtype):
    if kernel_device == "cuda" and "WELDNN_TEST_ONNX_CASES" not in os.environ:
        pytest.skip("the cases compile many kernels: set WELDNN_TEST_ONNX_CASES to a pattern, such as '.'")
    failures = []
    for name in each(os.environ.get("WELDNN_TEST_ONNX_CASES", SAMPLE)):
        if name.split("_")[0] != LEFT_OUT.get(dtype) and (made := retyped(cases.load()[name], dtype)):
            try:
                assert_close(run(*made, kernel_device), run(*made), 2e-3 if dtype == "float16" else 1e-5)
            except (AssertionError, WeldnnError) as error:
                failures.append(f"{name}: {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)


def in_float64(functions):
    """Each function of thirds, less its own value in float32, which leaves only the digits that float64 adds."""
    values = np.float32([-7, -2, 1, 2, 3, 4, 5, 9, 100])

    def draw(s):
        a, b = (s.cast(s.given(grid.copy()), np.float64) / 3 for grid in np.meshgrid(values, values))
        start = s.map("where", a < b, a, a)  # All join this one's launch.
        results = (s.map(name, *(start, b)[: FUNCTIONS[name].arity]) for name in functions)
        return [s.cast(y / s.cast(s.cast(y, np.float32), np.float64) - 1, np.float32) for y in results]

    return Case(draw)


IN_FLOAT64 = [
    n for n, f in FUNCTIONS.items() if "f" in f.kinds and f.arity < 3 and not f.predicate and n not in ONLY_FLOAT32
]


def test_float64_between_two_casts_keeps_its_digits(kernel_device):
    results, exact = (in_float64(IN_FLOAT64).run(device) for device in (kernel_device, "cpu"))
    for name, actual, wanted in zip(IN_FLOAT64, results.values(), exact.values(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-13, err_msg=name)


def test_float64_between_two_casts_compiles():
    (compiled,) = compile_all(in_float64(IN_FLOAT64).plan().kernels, 90)
    assert "div.rn.f64" in compiled[0]["ptx"]


@pytest.mark.parametrize("function", sorted(ONLY_FLOAT32))
def test_approximations_are_refused_in_float64(function):
    with pytest.raises(ModelError, match=f"{function} of float64 is not supported"):
        in_float64([function]).lower()


def test_powers_of_integers_are_whole(kernel_device):
    model, feeds = one_node("Pow", np.int64([9, 3, 1024, 10, 7**8]), np.float32([0.5, 20, 0.5, 0.5, 0.125]), fed=2)
    assert run(model, feeds, kernel_device)[0].tolist() == [3, 3**20, 32, 3, 7]
