"""OpenCV's back ends and targets as weldnn's devices and precisions."""

from typing import Any

import numpy as np

from weldnn.dnn import _constants as constants
from weldnn.dnn._arguments import vector
from weldnn.dnn._errors import not_offered, public
from weldnn.errors import DeviceError, InputError

_BACKENDS = constants.DNN_BACKEND_DEFAULT, constants.DNN_BACKEND_OPENCV, constants.DNN_BACKEND_CUDA
_TARGETS = {
    constants.DNN_TARGET_CPU: ("cpu", "fp32"),
    constants.DNN_TARGET_CPU_FP16: ("cpu", "fp32"),
    constants.DNN_TARGET_CUDA: ("cuda", "fp32"),
    constants.DNN_TARGET_CUDA_FP16: ("cuda", "fp16"),
}


_chosen = 0
"""The GPU that `setDevice` has picked."""


def _name(prefix: str, value: Any) -> str:
    names = [name for name, number in vars(constants).items() if name.startswith(prefix) and number == value]
    return names[0] if names else f"a {prefix} of {value!r}"


def _require_gpu(index: int | None = None) -> None:
    from weldnn.runtime.gpu import Gpu

    Gpu.get(_chosen if index is None else index)


def getCudaEnabledDeviceCount() -> int:
    from weldnn.runtime.gpu import count_gpus

    return count_gpus() if len(getAvailableTargets(constants.DNN_BACKEND_CUDA)) else 0


@public
def setDevice(device: int) -> None:
    """For the networks whose first `forward` is yet to come."""
    global _chosen
    if not isinstance(device, int | np.integer) or device < 0:
        raise InputError(f"a device is a GPU's number, not {device!r}")
    _require_gpu(device)
    _chosen = int(device)


def getDevice() -> int:
    return _chosen


def on_chosen_gpu(device: str) -> str:
    return f"cuda:{_chosen}" if _chosen and device != "cpu" else device


def check_backend(backend: int) -> None:
    if backend not in _BACKENDS:
        raise not_offered(f"{_name('DNN_BACKEND', backend)}; use DNN_BACKEND_CUDA")


def device_and_precision(target: int) -> tuple[str, str]:
    if target not in list(_TARGETS):
        raise not_offered(f"{_name('DNN_TARGET', target)}; use DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16 or DNN_TARGET_CPU")
    if _TARGETS[target][0] == "cuda":
        try:
            _require_gpu()
        except DeviceError as error:
            raise DeviceError(f"{_name('DNN_TARGET', target)} needs a GPU: {error}") from None
    return _TARGETS[target]


def getAvailableTargets(be: int) -> Any:
    if be != constants.DNN_BACKEND_CUDA:
        return vector([constants.DNN_TARGET_CPU] if be in _BACKENDS else [], np.int32)
    try:
        _require_gpu()
    except DeviceError:
        return ()
    return vector([constants.DNN_TARGET_CUDA, constants.DNN_TARGET_CUDA_FP16], np.int32)
