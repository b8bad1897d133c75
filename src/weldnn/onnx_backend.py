"""weldnn as an `onnx.backend`. Its device "CPU" is `cpu`, and "CUDA" or "CUDA:1" is `cuda` or `cuda:1`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from weldnn.devices.opening import open_device
from weldnn.errors import InputError, ModelError, WeldnnError
from weldnn.formats.onnx import read
from weldnn.formats.onnx.table import NEWEST_OPSET
from weldnn.graph.options import Options
from weldnn.net import Net, load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, net: Net, outputs: list[str]) -> None:
        self._net, self._results, self._outputs = net, base.namedtupledict("Outputs", outputs), outputs

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a list in the order of the model's inputs, a dict or one array. Results go by position or by name."""
        if isinstance(inputs, list | tuple):
            inputs = _by_name([spec.name for spec in self._net.inputs], inputs)
        results = self._net.run(inputs)
        return self._results(*(results[name] for name in self._outputs))


def _by_name(names: list[str], arrays: list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    if len(arrays) != len(names):
        raise InputError(f"{len(arrays)} arrays were given for the {len(names)} inputs {names}")
    return dict(zip(names, arrays, strict=True))


def prepare(model: onnx.ModelProto, device: str = "CPU", *, precision: str = "fp32", **_: Any) -> base.BackendRep:
    """Loads a model. Other keywords are ignored, since ONNX's test runner passes its own."""
    net = load(model, device=device.lower(), precision=precision)
    return _Prepared(net, [output.name for output in model.graph.output])


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node on a list or dict of arrays, by default in the newest opset. `outputs_info` is not needed."""
    given = inputs if isinstance(inputs, Mapping) else _by_name(list(filter(None, node.input)), inputs)
    feeds, helper = {name: np.asarray(array) for name, array in given.items()}, onnx.helper
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
    model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
    return run_model(model, feeds, device, **options)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether weldnn reads every operator, attribute and type of the model."""
    try:
        read(model)
    except ModelError:
        return False
    return True


def supports_device(device: str) -> bool:
    try:
        open_device(device.lower(), Options("fp32", frozenset()))
    except WeldnnError:
        return False
    return True
