"""`weldnn doctor`."""

import os
import platform
import tempfile
from importlib import metadata

import numpy as np
import typer

import weldnn
from weldnn.cli import display
from weldnn.cli.cache import NO_FOLDER
from weldnn.errors import DeviceError, WeldnnError
from weldnn.toolchain import cache

_CONTAINER = "In a container, install the NVIDIA Container Toolkit on the host and start it with `--gpus all`."
_NO_DRIVER = (
    "If this machine has an NVIDIA GPU, install NVIDIA's driver, release 550 or later, and check it with `nvidia-smi`.",
    "The CUDA toolkit and cuDNN are not needed. Under WSL, install the driver on Windows.",
    _CONTAINER,
)
_OLD_DRIVER = ("Update NVIDIA's driver to release 550 or later. In a container, it is the host's driver that counts.",)
_HIDDEN = ("Unset CUDA_VISIBLE_DEVICES, or set it to the number of a GPU that `nvidia-smi -L` lists.",)
_NOT_STARTED = (
    "Run `nvidia-smi`. If it reports a version mismatch, the driver was updated while loaded: reboot.",
    "If it lists a GPU, check that this user may open /dev/nvidia*, and that no stub of libcuda is on LD_LIBRARY_PATH.",
    _CONTAINER,
)
_OLD_GPU = ("Use a GPU of the Turing generation (T4, GTX 16 and RTX 20 series) or later.",)
_NOT_OPENED = ("See in `nvidia-smi` whether another process has filled the GPU's memory or holds it exclusively.",)
_NO_ASSEMBLER = ("Install what the assembler's line asks for. Unset TRITON_PTXAS_PATH and the like, if they are set.",)
_FAILED_RUN = (
    "Check that the GPU has free memory and that a temporary folder is writable.",
    "Then run `weldnn cache --clear`, and reinstall with `pip install --force-reinstall 'triton>=3.6,<3.9'`.",
)


class _Findings:
    """Prints each finding at once, so that if the driver hangs, the last line shows where."""

    def __init__(self) -> None:
        self.advice: dict[str, None] = {}

    def add(self, label: str, text: object, advice: tuple[str, ...] = ()) -> None:
        display.facts([(label.ljust(len("cuda-bindings")), str(text))])
        self.advice |= dict.fromkeys(advice)


def doctor() -> None:
    """Check the driver, the GPUs and the compiler, and say what to do if no GPU is usable."""
    findings = _Findings()
    findings.add("weldnn", _version("weldnn"))
    findings.add("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in "numpy", "triton", "cuda-bindings":
        findings.add(package, _version(package))
    findings.add("Cache", _cache_state())
    working = [device for device in _gpus(findings) if _test_run(device, findings)]
    if working:
        print(f"\nweldnn is ready to run on {', '.join(working)}.")
        return
    on_cpu = _test_run("cpu", findings)
    print("\nNo GPU is usable." + (" Models run on the CPU, more slowly." if on_cpu else ""))
    for line in findings.advice:
        print(f"- {line}")
    raise typer.Exit(1)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"


def _cache_state() -> str:
    if not (folder := cache.folder()):
        return NO_FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"{folder} is not writable ({error.strerror}), so every start compiles anew: set WELDNN_CACHE_DIR"
    return str(folder)


def _gpus(findings: _Findings) -> list[str]:
    """The devices that open, and that kernels can be assembled for."""
    from weldnn.runtime import gpu

    advice: tuple[str, ...] = _NO_DRIVER
    try:
        version = gpu.driver_version()
        findings.add("Driver", f"supports CUDA {version // 1000}.{version % 1000 // 10}")
        advice = _OLD_DRIVER if version < gpu.OLDEST_DRIVER else _NOT_STARTED
        if not (count := gpu.count_gpus()):
            raise DeviceError("the NVIDIA driver sees no GPU")
    except DeviceError as error:
        hidden = advice is _NOT_STARTED and "CUDA_VISIBLE_DEVICES" in os.environ
        findings.add("GPU", f"none: {error}", _HIDDEN + advice if hidden else advice)
        return []
    devices = []
    for index in range(count):
        try:
            one = gpu.Gpu.get(index)
        except DeviceError as error:
            findings.add(f"GPU {index}", error, _OLD_GPU if "compute capability" in str(error) else _NOT_OPENED)
        else:
            findings.add(f"GPU {index}", f"{one.name}, compute capability {one.arch / 10}, {display.size(one.memory)}")
            if _has_assembler(one.real_arch, one.driver, findings):
                devices.append(f"cuda:{index}")
    return devices


def _has_assembler(arch: int, driver: int, findings: _Findings) -> bool:
    try:
        from weldnn.toolchain.triton_internals import Host, assembler

        tool = assembler(Host(arch, driver))
    except (DeviceError, ImportError, RuntimeError) as error:
        findings.add("Assembler", f"none: {error}", _NO_ASSEMBLER if isinstance(error, DeviceError) else _FAILED_RUN)
        return False
    findings.add("Assembler", f"CUDA {tool.release[0]}.{tool.release[1]}, {tool.path}")
    return True


def _test_run(device: str, findings: _Findings) -> bool:
    """A fused convolution, against the same sums written out in NumPy."""
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal(shape, np.float32) for shape in ((1, 16, 10, 10), (16, 16, 3, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), (3, 3), axis=(2, 3))
    expected = np.maximum(np.einsum("nchwij,kcij->nkhw", windows, weights), 0)
    try:
        difference = np.abs(weldnn.ops.conv(x, weights, activation="relu", device=device) - expected).max()
    except (WeldnnError, ImportError, OSError) as error:
        findings.add("Test run", f"failed on {device}: {error}", _FAILED_RUN)
        return False
    if right := bool(difference <= 1e-4 * expected.max()):
        findings.add("Test run", f"a convolution on {device} is right")
    else:
        findings.add("Test run", f"a convolution on {device} is wrong by {difference:.3g}", _FAILED_RUN)
    return right
