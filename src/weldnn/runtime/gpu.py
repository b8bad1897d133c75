"""A GPU and its context, through the driver API."""

from __future__ import annotations

import os
import threading
from typing import Any, ClassVar

from cuda.bindings import driver as cu

from weldnn.errors import DeviceError, OutOfMemoryError
from weldnn.plan import cards

OLDEST_ARCH = 75
OLDEST_DRIVER = 12040
"""CUDA 12.4: graphs with programmatic dependencies, and cubins from Triton's assembler."""

_Attribute = cu.CUdevice_attribute

_FATAL = frozenset({214, 700, 702, 710, *range(714, 720)})
"""The driver's codes for a kernel's fault or an uncorrectable memory error, which every later call repeats."""
_FORKED = "start workers with the 'spawn' method"


def check(result: tuple[Any, ...], doing: str = "") -> Any:
    """The value of a driver call."""
    if status := result[0]:
        text = cu.cuGetErrorString(status)[1]
        message = f"{doing or 'a CUDA call'} failed: {text.decode() if text else 'unknown error'} ({status.name})"
        if int(status) in _FATAL:
            message += "; CUDA cannot recover from this, so no GPU work is possible until the process is restarted"
        raise (OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError)(message)
    return result[1] if len(result) > 1 else None


def driver_version() -> int:
    """The newest CUDA version that the driver supports, as 1000 * major + 10 * minor."""
    try:
        return int(check(cu.cuDriverGetVersion()))
    except DeviceError:
        raise
    except Exception:  # The bindings' error for a missing library has changed its type between releases.
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1 cannot be loaded)") from None


def count_gpus() -> int:
    if (version := driver_version()) < OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}; 12.4 is needed")
    status = cu.cuInit(0)
    if status[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise DeviceError(
            "the NVIDIA driver sees no GPU" + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden!r})")
        )
    if status[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(f"the NVIDIA driver cannot start; if CUDA was used before this process forked, {_FORKED}")
    check(status, "starting the NVIDIA driver")
    return int(check(cu.cuDeviceGetCount()))


class Gpu:
    """Uses the device's primary context, as PyTorch and CuPy do."""

    _opened: ClassVar[dict[int, Gpu]] = {}
    _opening = threading.Lock()

    @classmethod
    def get(cls, index: int) -> Gpu:
        with cls._opening:
            if index not in cls._opened:
                cls._opened[index] = cls(index)
            return cls._opened[index]

    def __init__(self, index: int) -> None:
        if index >= (count := count_gpus()):
            raise DeviceError(f"there is no GPU {index}: the driver sees {count}")
        device = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            return int(check(cu.cuDeviceGetAttribute(getattr(_Attribute, "CU_DEVICE_ATTRIBUTE_" + name), device)))

        self.index, self.device = index, f"cuda:{index}" if index else "cuda"
        self.name: str = check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
        self.arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if self.arch < OLDEST_ARCH:
            raise DeviceError(f"{self.name} has compute capability {self.arch / 10}; 7.5 or later is needed")
        self.sms = attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.cache = attribute("L2_CACHE_SIZE")
        self.real_arch, self.driver = self.arch, driver_version()
        if older := cards.emulated(self.arch, self.shared_memory):
            self.name, self.arch = f"{self.name} as sm_{older}", older
            self.sms, self.shared_memory, self.cache = cards.CARDS[older]
        self.memory = int(check(cu.cuDeviceTotalMem(device)))
        self._context = check(cu.cuDevicePrimaryCtxRetain(device), f"opening {self.name}")
        self._process = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, in which the parent's context is unusable."""
        return os.getpid() != self._process

    def __enter__(self) -> Gpu:
        """Makes the context current on this thread, until the caller's own is restored."""
        if self.inherited:
            raise DeviceError(f"the GPU was opened before this process forked; {_FORKED}")
        check(cu.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *exception: object) -> None:
        cu.cuCtxPopCurrent()


os.register_at_fork(after_in_child=lambda: setattr(Gpu, "_opening", threading.Lock()))
