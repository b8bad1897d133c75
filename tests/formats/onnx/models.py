"""Making small ONNX models, and comparing with onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import weldnn

LEVELS = "DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_ALL"
"""Those of onnxruntime's optimiser."""


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def parse(text, opset=17, domains=()):
    """A model from ONNX's text form, without its header."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def one_node(op_type, *inputs, opset=17, fed=1, outputs=1, **attributes):
    """A model of one node, and its feeds. The first `fed` inputs are fed, the rest are initializers; None is absent."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: arrays[name] for name in names[:fed] if name}
    domain, _, op_type = op_type.rpartition(".")
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def run(model, feeds, device="cpu"):
    with weldnn.load(model, device=device) as net:
        return list(net.run(feeds).values())


def run_onnxruntime(model, feeds, level="ENABLE_ALL"):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_close(results, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` times the largest expected value; all else is exact."""
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(result, wanted)


def agrees(model, feeds, device="cpu", tolerance=1e-5):
    assert_close(run(model, feeds, device), run_onnxruntime(model, feeds), tolerance)
