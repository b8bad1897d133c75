"""What a device offers to `Net`, and the choice of one."""

import contextlib
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from weldnn.errors import DeviceError, InputError
from weldnn.graph.core import Graph, Value
from weldnn.graph.evaluate import evaluate
from weldnn.graph.types import Array

if TYPE_CHECKING:
    from weldnn.compiler.cuda import CudaBackend
    from weldnn.runtime.gpu import Gpu

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")

Timings = list[tuple[tuple[str, ...], float]]
"""For each step of a program, the layers that it computes and its seconds."""


def isolating() -> bool:
    """A test mode: each tensor has its own allocation, filled with NaN, in place of its part of the arena."""
    return os.environ.get("WELDNN_ISOLATE") == "1"


@dataclass(frozen=True)
class Options:
    precision: str = "fp32"
    keep_fp32: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision {self.precision!r} is none of {', '.join(PRECISIONS)}")


class Program(Protocol):
    """A concrete graph made ready to run. One thread uses it at a time."""

    @property
    def nbytes(self) -> int:
        """The device memory that it holds, apart from weights."""

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]: ...

    def profile(self, feeds: Mapping[str, Array]) -> Timings: ...

    def close(self) -> None: ...


class Backend(Protocol):
    name: str

    def prepare(self, graph: Graph, tune: bool) -> Program: ...


class CpuProgram:
    nbytes = 0

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(
        self, feeds: Mapping[str, Array], observe: Callable[[Value, Array], Array] | None = None
    ) -> dict[str, Array]:
        results = evaluate(self.graph, feeds, observe=observe)
        return {name: array.astype(self.graph.outputs[name].dtype, order="C") for name, array in results.items()}

    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        timings: Timings = []
        last = time.perf_counter()

        def observe(value: Value, array: Array) -> Array:
            nonlocal last
            if value.node and value is value.node.outputs[0]:
                start, last = last, time.perf_counter()
                timings.append((value.node.names, last - start))
            return array

        self.run(feeds, observe)
        return timings

    def close(self) -> None:
        pass


class CpuBackend:
    """Computes in float32 whatever the precision: a CPU gains nothing from less."""

    name = "cpu"

    def prepare(self, graph: Graph, tune: bool) -> Program:
        from weldnn.passes import simplify  # A saved engine starts sooner without the passes.

        return CpuProgram(simplify(graph))


def _gpu_index(device: str) -> int | None:
    found = re.fullmatch(r"auto|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    return int(found[1] or 0) if found else None


def start_opening(device: str) -> None:
    """The driver takes most of a second to open a GPU, which it can do while the model is read."""

    def open_gpu(index: int) -> None:
        from weldnn.runtime.gpu import Gpu

        with contextlib.suppress(DeviceError):  # `open_backend` meets it again.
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


def compiling_backend(gpu: "Gpu", options: Options) -> "CudaBackend":
    try:
        from weldnn.compiler.cuda import CudaBackend
    except ImportError as error:
        raise DeviceError(f"building a plan for {gpu.name} needs Triton, which cannot be imported: {error}") from None
    return CudaBackend(gpu, options)


def open_backend(device: str, options: Options) -> Backend:
    if gpu := find_gpu(device):
        return compiling_backend(gpu, options)
    if device == "interpret":
        from weldnn.compiler.interpret import InterpretBackend

        return InterpretBackend(options)
    return CpuBackend()
