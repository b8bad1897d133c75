"""The kernels and weights that a network has on its GPU. Plans share them; they go with the last to use them."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from weldnn.kernels.common.call import Target
from weldnn.kernels.common.tensor import Packing
from weldnn.plan.kernel import Binary, Kernel
from weldnn.runtime.gpu import Gpu
from weldnn.runtime.graph import Function
from weldnn.runtime.memory import Allocation, Stream
from weldnn.toolchain.build import build, is_cached, jobs
from weldnn.toolchain.triton_internals import Host, TooLarge

_AHEAD = 4
"""The most kernels that each core compiles ahead at a time, which takes a second or two."""


class Loader:
    """The context must be current for its methods."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, Stream(gpu)
        self.target = Target(gpu.arch, gpu.sms, gpu.shared_memory, gpu.cache)
        self.host = Host(gpu.real_arch, gpu.driver)
        self._functions: WeakValueDictionary[Kernel, Function] = WeakValueDictionary()
        self._ahead: dict[Kernel, Binary | str] = {}
        self.weights: WeakValueDictionary[str, Allocation] = WeakValueDictionary()

    def functions(
        self, kernels: Iterable[Kernel], advance: Callable[[], None] = lambda: None
    ) -> tuple[dict[Kernel, Function], dict[Kernel, str]]:
        """The kernels that can run here, and for the others, why not."""
        found = {kernel: self._functions.get(kernel) for kernel in kernels}
        functions, failures = {kernel: function for kernel, function in found.items() if function}, {}
        missing = [kernel for kernel in found if kernel not in functions]
        binaries = {kernel: self._ahead[kernel] for kernel in missing if kernel in self._ahead}
        binaries |= build((kernel for kernel in missing if kernel not in binaries), self.gpu.arch, advance, self.host)
        for kernel, binary in binaries.items():
            if isinstance(binary, str):
                failures[kernel] = binary
            elif binary.shared > self.gpu.shared_memory:
                failures[kernel] = TooLarge(f"it needs {binary.shared} bytes of shared memory")
            else:
                functions[kernel] = self._functions[kernel] = Function(self.gpu, kernel.name, binary)
        return functions, failures

    def compile_ahead(self, needed: Iterable[Kernel], likely: Iterable[Kernel]) -> None:
        """If a needed kernel must be compiled, some likely ones are too, to save later waits."""

        def is_missing(kernel: Kernel) -> bool:
            return not (
                kernel in self._functions or kernel in self._ahead or is_cached(kernel, self.gpu.arch, self.host)
            )

        if missing := list(filter(is_missing, needed)):
            more = [kernel for kernel in dict.fromkeys(likely) if kernel not in missing and is_missing(kernel)]
            self._ahead |= build(missing + more[: _AHEAD * jobs()], self.gpu.arch, host=self.host)

    def constants(self, packings: Mapping[str, Packing]) -> dict[str, Allocation]:
        constants = {key: allocation for key in packings if (allocation := self.weights.get(key))}
        if missing := [key for key in packings if key not in constants]:
            with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
                for key, array in zip(missing, pool.map(lambda key: packings[key].array(), missing), strict=True):
                    constants[key] = self.weights[key] = Allocation.of(self.stream, array)
        return constants
