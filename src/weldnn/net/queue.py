"""A network's queued runs on a GPU: what `map`, GPU arrays, `stream=` and models in stages go by."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weldnn.devices.host import HostProgram
from weldnn.errors import InputError, ModelError
from weldnn.graph.builder import Builder
from weldnn.graph.types import FLOAT64, Shape, TensorSpec, is_float
from weldnn.net import signature
from weldnn.net.lru import Lru
from weldnn.net.programs import Entry, Programs, stack_on_host
from weldnn.runtime.arrays import DEFAULT_STREAM, Borrower, GpuArray, OwnArray, rows
from weldnn.runtime.gpu import check
from weldnn.runtime.memory import Allocation
from weldnn.runtime.pipeline import SLOTS, Feed, Job, Pipeline
from weldnn.stages.stage import FOR_HOST, Stage

_MOST_CONVERTERS = 8

Finish = Callable[[], dict[str, Any]]


class RunQueue:
    def __init__(self, specs: Mapping[str, TensorSpec], programs: Programs) -> None:
        self._specs, self._programs, self._turns = specs, programs, programs.turns
        workspace = programs.device.workspace  # type: ignore[attr-defined]
        self._gpu, self._pipeline = workspace.gpu, Pipeline(workspace)
        self._own, self._up = int(self._pipeline.own.handle), int(self._pipeline.up.handle)
        self._converters = Lru[Programs](lambda held: len(held) >= _MOST_CONVERTERS)
        self._checked: list[Shape] | None = None
        with self._gpu:
            self._borrower = Borrower(self._gpu)

    def start(self, given: dict[str, Any], out: dict[str, Any], stream: int | None, read_now: bool) -> Finish:
        """Queues a run, and gives the function that finishes it. With `read_now`, the caller may reuse the inputs."""
        with self._turns.running, self._gpu:
            self._turns.check_open()
            work = self._own if stream is None else stream or DEFAULT_STREAM
            if stream is not None and check(cu.cuStreamIsCapturing(work), "using the stream"):
                raise InputError("the stream is being captured into a CUDA graph, which a run cannot join")
            on_gpu = any(not isinstance(x, np.ndarray | OwnArray) for x in given.values())
            read_now = read_now and on_gpu
            feeds = {
                name: self._feed(signature.spec_of(self._specs, name), x, work, read_now) for name, x in given.items()
            }
            targets = {name: self._target(name, buffer, work) for name, buffer in out.items()}
            if (shapes := [x.shape for x in feeds.values()]) != self._checked:
                if apart := signature.pictures_apart(self._specs, dict(zip(feeds, shapes, strict=True))):
                    results = self._run_apart(feeds, targets, on_gpu, work, *apart)
                    return lambda: results | out
                self._checked = shapes
            if (entry := self._programs.find(feeds)).stage:
                results = self._run_stages(entry, feeds, targets, on_gpu, work)
                return lambda: results | out
            program: Any = entry.program
            names = program.output_names
            if targets:
                signature.check_out(targets, {port.name: port for port in program.plan.outputs})
            job = self._pipeline.submit(program, feeds, targets, names if on_gpu else (), work, read_now=read_now)

        def finish() -> dict[str, Any]:
            results = job.wait() if stream is None or job.collect else job.results
            return {name: out[name] if name in out else results[name] for name in names}

        return finish

    def close(self) -> None:
        self._converters.close()
        self._pipeline.close()

    def _feed(self, spec: TensorSpec, given: Any, work: int, read_now: bool) -> Feed:
        if isinstance(given, np.ndarray | OwnArray):
            return given
        array, order = self._borrower.dense(given, self._up if read_now else work, f"input {spec.name!r}")
        if array.dtype == spec.dtype and not order:
            return array
        inverse = tuple(map(int, np.argsort(order or range(len(array.shape)))))
        signature.pictures_apart({spec.name: spec}, {spec.name: tuple(array.shape[axis] for axis in inverse)})
        return self._converted(spec, array, inverse, work, read_now)

    def _converted(self, spec: TensorSpec, array: GpuArray, order: Shape, work: int, read_now: bool) -> GpuArray:
        """The array in the declared type and order of axes, by a kernel of its own."""
        refusal = f"input {spec.name!r} holds {array.dtype} values on the GPU: convert them to {spec.dtype} first"
        allowed = array.dtype.kind != "c" if is_float(spec.dtype) else np.can_cast(array.dtype, spec.dtype)
        if not allowed or array.dtype == FLOAT64:
            raise InputError(refusal)
        key = array.dtype, spec.dtype, order
        if not (programs := self._converters.get(key)):
            graph = converter(*key)
            programs = self._converters.add(key, Programs(lambda: graph, self._programs.device, self._turns))
        try:
            program: Any = programs.find({"x": array}).program
        except (InputError, ModelError):
            self._turns.check_open()
            raise InputError(refusal) from None
        return self._pipeline.submit(program, {"x": array}, {}, "y", work, read_now=read_now).results["y"]

    def _target(self, name: str, buffer: Any, work: int) -> Any:
        if not signature.is_on_gpu(buffer):
            return signature.host_buffer(name, buffer)
        if type(buffer).__module__.startswith("jax"):
            raise InputError(f"out {name!r} is a JAX array, which may not be changed")
        array, order = self._borrower.dense(buffer, work, f"out {name!r}", to_write=True)
        if order:
            raise InputError(f"out {name!r} must be contiguous")
        return array

    def _on_own_stream(self, work: int) -> None:
        """For runs that the host waits for, and whose inputs may have been ordered before another stream."""
        self._borrower.follow(work, self._own)
        self._borrower.follow(self._up, self._own)

    def _run_stages(
        self, entry: Entry, feeds: dict[str, Feed], out: dict[str, Any], on_gpu: bool, work: int
    ) -> dict[str, Any]:
        """Only counts, conditions and the inputs of layers in Python come to the host on the way."""
        pipeline = self._pipeline

        def on_host(x: Feed) -> Any:
            return pipeline.deliver(x, None) if isinstance(x, GpuArray) else x

        def run(program: Any, given: dict[str, Feed], stage: Stage) -> dict[str, Any]:
            if isinstance(program, HostProgram):
                return program.run({name: on_host(given[name]) for name in program.graph.inputs})
            staying = [name for name in program.output_names if name not in FOR_HOST]
            if not stage.then and not on_gpu:  # What needs no trimming comes down at once, through pinned memory.
                staying = [name for name in staying if name in stage.shapes or name in out]
            results = pipeline.submit(program, given, {}, staying, for_caller=not stage.then and on_gpu).wait()
            return {name: results[name] for name in program.output_names}

        def stack(items: list[Feed], shape: Shape) -> Feed:
            if all(isinstance(item, GpuArray) for item in items):
                return pipeline.stack(items, shape)  # type: ignore[arg-type]
            return stack_on_host(list(map(on_host, items)), shape)

        self._on_own_stream(work)
        found = self._programs.run_stages(entry, feeds, run, stack)
        results = {name: x if shape is None else replace(x, shape=shape) for name, (x, shape) in found.items()}
        signature.check_out(out, results)
        there = {n for n, x in results.items() if n not in out and (on_gpu or isinstance(x, np.ndarray))}
        return {n: x if n in there else pipeline.deliver(x, out.get(n)) for n, x in results.items()}

    def _run_apart(
        self, feeds: dict[str, Feed], out: dict[str, Any], on_gpu: bool, work: int, count: int, batched: list[str]
    ) -> dict[str, Any]:
        """Runs each picture of a model that is fixed at batch 1 into its row of the results."""
        self._on_own_stream(work)
        jobs: list[Job] = []
        for index in range(count or 1):
            if count:
                one = feeds | {name: _row(feeds[name], index) for name in batched}
            else:  # One blank picture shows the results' shapes.
                one = feeds | {name: np.zeros((1, *feeds[name].shape[1:]), feeds[name].dtype) for name in batched}
            entry = self._programs.find(one)
            program: Any = entry.program
            if entry.stage:
                results = self._run_stages(entry, one, {}, True, self._own)
            else:
                results = {port.name: port for port in program.plan.outputs}
            if not index:
                stacked = {name: TensorSpec(name, y.dtype, (count, *y.shape[1:])) for name, y in results.items()}
                signature.check_out(out, stacked)
                out = {name: out[name] if name in out else self._empty(s, on_gpu) for name, s in stacked.items()}
            for name, y in results.items():
                signature.check_stacking(name, y.shape, out[name].shape)
            targets = {name: _row(array, index) for name, array in out.items()} if count else {}
            if entry.stage:
                for name, target in targets.items():
                    self._pipeline.deliver(results[name], target)
            else:
                jobs.append(self._pipeline.submit(program, one, targets, ()))
            while len(jobs) > (SLOTS if index < count - 1 else 0):
                jobs.pop(0).wait()
        return out

    def _empty(self, spec: TensorSpec, on_gpu: bool) -> Any:
        shape: Shape = spec.declared or ()
        if not on_gpu:
            return np.empty(shape, spec.dtype)
        block = Allocation(self._pipeline.own, math.prod(shape) * spec.dtype.itemsize)
        return GpuArray(shape, spec.dtype, self._gpu, block.address, block)


def converter(source: np.dtype[Any], target: np.dtype[Any], order: tuple[int, ...]) -> Any:
    """The graph from "x" to "y" that changes an array's type and the order of its axes."""
    b = Builder()
    return b.build({"y": b.transpose(b.cast(b.input("x", None, source), target), order)})


def _row(array: Any, index: int) -> Any:
    return rows(array, index, 1) if isinstance(array, GpuArray) else array[index : index + 1]
