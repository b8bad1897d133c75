"""Kernels to cubins: from the cache, or compiled side by side.

Much of Triton's front end holds the interpreter's lock, so many kernels go to worker processes.
"""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from weldnn.plan.kernel import Binary, Kernel
from weldnn.toolchain import cache, triton_internals
from weldnn.toolchain.triton_internals import Host
from weldnn.workers import Stopped, workers

_FOR_THREADS = 5
"""Up to this many kernels, starting workers costs more than it saves."""

Compiler = Callable[[Kernel, int, Host | None], Binary | str]


def jobs() -> int:
    return int(os.environ.get("WELDNN_JOBS") or len(os.sched_getaffinity(0)))


def is_cached(kernel: Kernel, arch: int, host: Host | None = None) -> bool:
    return cache.read("kernel", triton_internals.kernel_key(kernel, arch, host)) is not None


def build(
    kernels: Iterable[Kernel], arch: int, advance: Callable[[], None] = lambda: None, host: Host | None = None
) -> dict[Kernel, Binary | str]:
    """Each kernel's binary, or why it has none. `advance` is called for each."""
    keys = {kernel: triton_internals.kernel_key(kernel, arch, host) for kernel in dict.fromkeys(kernels)}
    built: dict[Kernel, Binary | str] = {}
    for kernel, key in keys.items():
        if stored := cache.read("kernel", key):
            built[kernel] = _unpacked(stored)
            advance()
    if missing := [kernel for kernel in keys if kernel not in built]:
        count = min(len(missing), jobs())
        with _workers() if len(missing) > _FOR_THREADS and count > 1 and sys.executable else _here() as compiler:
            pool = ThreadPoolExecutor(max(count, 1))
            try:
                pending = {pool.submit(compiler, kernel, arch, host): kernel for kernel in missing}
                for future in as_completed(pending):
                    result = built[pending[future]] = future.result()
                    if isinstance(result, Binary):
                        cache.write("kernel", keys[pending[future]], _packed(result))
                    advance()
            finally:
                pool.shutdown(cancel_futures=True)
    return built


def _packed(binary: Binary) -> bytes:
    return (
        json.dumps([binary.threads, binary.shared, binary.descriptors]).encode() + b"\n" + zlib.compress(binary.cubin)
    )


def _unpacked(stored: bytes) -> Binary:
    header, _, cubin = stored.partition(b"\n")
    threads, shared, descriptors = json.loads(header)
    return Binary(zlib.decompress(cubin), threads, shared, tuple(map(tuple, descriptors)))


def _compile(kernel: Kernel, arch: int, host: Host | None) -> Binary | str:
    try:
        return triton_internals.compile_kernel(kernel, arch, host)
    except Exception as error:
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return f"{type(error).__name__}: {error}"


@contextmanager
def _here() -> Iterator[Compiler]:
    with triton_internals.exclusive:
        yield _compile


@contextmanager
def _workers() -> Iterator[Compiler]:
    def compile_there(kernel: Kernel, arch: int, host: Host | None) -> Binary | str:
        try:
            return call(_compile, kernel, arch, host)
        except Stopped as status:
            return f"the compiler stopped with status {status}"

    with workers({"TRITON_DISABLE_LINE_INFO": "1"}) as call:
        yield compile_there
