"""What the cases' processes share, so that nothing is made twice: exports, references and one pool of compilers."""

import contextlib
import functools
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.managers import BaseManager

import numpy as np

from benchmarks.networks import DISTINCT, OPERATORS
from weldnn.toolchain import build


def _in_torch(function, *arguments):
    from benchmarks import torch_network

    getattr(torch_network, function)(*arguments)


class Services:
    """Exports and references that `models` already holds are taken as they are."""

    def __init__(self, models, compiler):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.torch_network", "onnx"])
        self._models, self._compiler, self._begun, self._lock = models, compiler, {}, threading.Lock()
        self._torch = ProcessPoolExecutor(build.jobs(), context)
        # The compilers inherit their threads' priority, and give way to whoever has the GPU.
        self._compilers = ThreadPoolExecutor(build.jobs(), initializer=os.nice, initargs=(10,))

    def _once(self, pool, *call):
        with self._lock:
            if call not in self._begun:
                self._begun[call] = pool.submit(*call)
        return self._begun[call]

    def _file(self, name, wait, *call):
        if not (path := self._models / name).exists():
            writing = self._once(self._torch, _in_torch, *call, path)
            if wait:
                writing.result()
        return path

    def export(self, name, wait=True):
        return self._file(f"{name}.onnx", wait, "write_export", name)

    def reference(self, name, batch, wait=True):
        batch = batch if name in OPERATORS else min(batch, DISTINCT)
        return self._file(f"{name}-{batch}.npz", wait, "write_reference", name, batch)

    def compile(self, *arguments):
        return self._once(self._compilers, self._compiler, *arguments).result()

    def close(self):
        for pool in self._compilers, self._torch:
            pool.shutdown(cancel_futures=True)


class _Manager(BaseManager):
    def __init__(self, folder):
        super().__init__(str(folder / "services"), folder.name.encode())


@contextlib.contextmanager
def serving(folder, models):
    """Through a socket in `folder`, which only this user may enter."""
    with build._workers() as compiler, contextlib.closing(Services(models, compiler)) as services:
        _Manager.register("services", lambda: services)
        server = _Manager(folder).get_server()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with contextlib.closing(server.listener):
            yield services


@functools.cache
def services_in(folder):
    _Manager.register("services")
    manager = _Manager(folder)
    manager.connect()
    return manager.services()


def compile_there(folder):
    """From now on, this process has its kernels compiled in the shared pool."""
    build._here = build._workers = functools.partial(contextlib.nullcontext, services_in(folder).compile)


def references_for(case, folder):
    with np.load(services_in(folder).reference(case.name, case.batch)) as outputs:
        return [np.resize(y, (case.batch, *y.shape[1:])) for y in outputs.values()]
