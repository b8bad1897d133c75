"""From a device's name to the device."""

import contextlib
import re
import sys
import threading
import warnings
from typing import TYPE_CHECKING

from weldnn.devices.base import Device
from weldnn.devices.cpu import CpuDevice
from weldnn.errors import DeviceError, InputError
from weldnn.graph.options import Options

if TYPE_CHECKING:
    from weldnn.devices.cuda import CudaDevice
    from weldnn.runtime.gpu import Gpu
    from weldnn.runtime.workspace import Workspace


def _gpu_index(device: str) -> int | None:
    found = re.fullmatch(r"auto|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    return int(found[1] or 0) if found else None


def start_opening(device: str) -> None:
    """The driver takes most of a second to open a GPU, which it can do while the model is read."""

    def open_gpu(index: int) -> None:
        from weldnn.runtime.gpu import Gpu

        with contextlib.suppress(DeviceError):  # `open_device` meets it again.
            Gpu.get(index)

    if (index := _gpu_index(device)) is not None and "weldnn.runtime.gpu" not in sys.modules:
        threading.Thread(target=open_gpu, args=(index,), name="weldnn-open-gpu").start()


def find_gpu(device: str) -> "Gpu | None":
    """The GPU that a device's name stands for, if it stands for one."""
    if device in ("cpu", "interpret"):
        return None
    if (index := _gpu_index(device)) is None:
        raise InputError(f"device {device!r} is none of auto, cuda, cuda:N, cpu, interpret")
    from weldnn.runtime.gpu import Gpu

    try:
        return Gpu.get(index)
    except DeviceError as error:
        if device != "auto":
            raise
        warnings.warn(f"weldnn runs on the CPU: {error}", RuntimeWarning, stacklevel=5)
        return None


def quietly_chosen(device: str) -> str:
    """What "auto" stands for, for work on the way to a network, whose loading warns of a missing GPU."""
    with contextlib.suppress(DeviceError):
        return "cuda" if device == "auto" and find_gpu("cuda") else device
    return "cpu"


def compiling_device(gpu: "Gpu", options: Options, workspace: "Workspace | None" = None) -> "CudaDevice":
    try:
        from weldnn.devices.cuda import CudaDevice
    except ImportError as error:
        raise DeviceError(f"building a plan for {gpu.name} needs Triton, which cannot be imported: {error}") from None
    return CudaDevice(gpu, options, workspace)


def open_device(device: str, options: Options) -> Device:
    if gpu := find_gpu(device):
        return compiling_device(gpu, options)
    if device == "interpret":
        from weldnn.devices.interpret import InterpretDevice

        return InterpretDevice(options)
    return CpuDevice(options)
