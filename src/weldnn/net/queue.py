"""A network's queued runs on a GPU: what `map`, GPU arrays, `stream=` and `Chained` go by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weldnn.errors import InputError, ModelError
from weldnn.graph.builder import Builder
from weldnn.graph.types import FLOAT64, Shape, TensorSpec
from weldnn.net import signature
from weldnn.net.lru import Lru
from weldnn.net.programs import Programs
from weldnn.runtime.arrays import DEFAULT_STREAM, GpuArray, borrow, rows
from weldnn.runtime.executable import Executable
from weldnn.runtime.gpu import Gpu, check
from weldnn.runtime.memory import Allocation, Event, Stream
from weldnn.runtime.pipeline import SLOTS, CopyStreams, Feed, Job, Produced, submit

_MOST_CONVERTERS = 8


class RunQueue:
    def __init__(self, specs: Mapping[str, TensorSpec], programs: Programs) -> None:
        self._specs, self._programs, self._turns = specs, programs, programs.turns
        self._gpu = Gpu.get(int(programs.device.name.partition(":")[2] or 0))
        self._copies = CopyStreams(Stream(self._gpu), Stream(self._gpu))
        self._converters = Lru[Programs](lambda held: len(held) >= _MOST_CONVERTERS)
        with self._gpu:
            self._called = Event(self._gpu)

    def start(self, feeds: dict[str, Any], out: dict[str, Any], stream: int | None) -> Callable[[], dict[str, Any]]:
        """Queues a run, and gives the function that finishes it. By then the caller may reuse the inputs."""
        with self._turns.running, self._gpu:
            self._turns.check_open()
            if stream is not None:
                stream = stream or DEFAULT_STREAM
                if check(cu.cuStreamIsCapturing(stream), "using the stream"):
                    raise InputError("the stream is being captured into a CUDA graph, which a run cannot join")
                self._called.record(stream)
                self._called.hold(self._copies.up.handle)
            job, names = self._submit(feeds, out, stream is None)
            if stream is not None:
                job.done.hold(stream)

        def finish() -> dict[str, Any]:
            results = job.wait() if stream is None or job.needs_host else job.results
            return {name: out[name] if name in out else results[name] for name in names}

        return finish

    def close(self) -> None:
        self._converters.close()

    def _submit(self, given: dict[str, Any], out: dict[str, Any], wait_for_inputs: bool) -> tuple[Job, list[str]]:
        on_gpu = any(map(signature.is_on_gpu, given.values()))
        feeds = {name: self._feed(self._specs[name], x) for name, x in given.items()}
        targets = {name: self._target(name, buffer) for name, buffer in out.items()}
        if apart := signature.pictures_apart(self._specs, {name: x.shape for name, x in feeds.items()}):
            job, names = self._submit_apart(given, feeds, targets, on_gpu, *apart)
        else:
            program = self._find(self._programs, feeds)
            signature.check_out(targets, {port.name: port for port in program.plan.outputs})
            job, names = submit(program, self._copies, feeds, targets, on_gpu), program.output_names
        if on_gpu and wait_for_inputs:
            job.arrived.synchronize()
        return job, names

    def _find(self, programs: Programs, feeds: Mapping[str, Feed]) -> Executable:
        def ask(dependence: Any) -> dict[str, Any]:
            return submit(dependence, self._copies, feeds, {}, False).wait()

        program = programs.find(feeds, ask)
        assert isinstance(program, Executable)
        return program

    def _feed(self, spec: TensorSpec, given: Any) -> Feed:
        if isinstance(given, np.ndarray):
            return given
        if isinstance(given, signature.Chained):
            return self._produced(spec, given)
        array, order = borrow(given, self._copies.up, f"input {spec.name!r}")
        if array.dtype == spec.dtype and order == tuple(sorted(order)):
            return array
        inverse = tuple(map(int, np.argsort(order)))
        signature.pictures_apart({spec.name: spec}, {spec.name: tuple(array.shape[axis] for axis in inverse)})
        return self._converted(spec, array, inverse)

    def _converted(self, spec: TensorSpec, array: GpuArray, order: tuple[int, ...]) -> GpuArray:
        """The array in the declared type and order of axes, by a kernel of its own."""
        refusal = f"input {spec.name!r} holds {array.dtype} values on the GPU: convert them to {spec.dtype} first"
        allowed = array.dtype.kind != "c" if spec.dtype.kind == "f" else np.can_cast(array.dtype, spec.dtype)
        if not allowed or array.dtype == FLOAT64:
            raise InputError(refusal)
        key = array.dtype, spec.dtype, order
        if not (programs := self._converters.get(key)):
            graph = converter(*key)
            programs = self._converters.add(key, Programs(lambda: graph, self._programs.device, self._turns))
        try:
            program = self._find(programs, {"x": array})
        except (InputError, ModelError):
            self._turns.check_open()
            raise InputError(refusal) from None
        return submit(program, self._copies, {"x": array}, {}, True).results["y"]

    def _target(self, name: str, buffer: Any) -> Any:
        if not signature.is_on_gpu(buffer):
            return signature.host_buffer(name, buffer)
        if type(buffer).__module__.startswith("jax"):
            raise InputError(f"out {name!r} is a JAX array, which may not be changed")
        array, order = borrow(buffer, self._copies.up, f"out {name!r}", to_write=True)
        if order != tuple(sorted(order)):
            raise InputError(f"out {name!r} must be contiguous")
        return array

    def _produced(self, spec: TensorSpec, chained: signature.Chained) -> Produced:
        other: RunQueue = chained.net._open_queue()
        items = chained.items
        if other._gpu is not self._gpu:
            raise InputError(f"input {spec.name!r} comes from a network on {other._gpu.device}, which is another GPU")
        first = signature.as_feeds(other._specs, items[0], deferring=True)
        with other._turns.running:
            (port,) = other._program_for(first)[0].plan.outputs
        if port.dtype != spec.dtype:
            raise InputError(f"input {spec} comes from a network that gives {port.dtype}")

        def start(target: GpuArray) -> list[Job]:
            jobs, count = [], port.shape[0]
            for index, item in enumerate(items):
                given = signature.as_feeds(other._specs, item, deferring=True) if index else first
                with other._turns.running:
                    jobs.append(other._submit_into(given, port.name, rows(target, index * count, count)))
            return jobs

        return Produced((len(items) * port.shape[0], *port.shape[1:]), start)

    def _program_for(self, given: dict[str, Any]) -> tuple[Executable, dict[str, Feed]]:
        feeds = {name: self._feed(self._specs[name], x) for name, x in given.items()}
        signature.pictures_apart(self._specs, {name: x.shape for name, x in feeds.items()})
        return self._find(self._programs, feeds), feeds

    def _submit_into(self, given: dict[str, Any], name: str, target: GpuArray) -> Job:
        program, feeds = self._program_for(given)
        signature.check_out({name: target}, {port.name: port for port in program.plan.outputs})
        job = submit(program, self._copies, feeds, {name: target}, True)
        if any(map(signature.is_on_gpu, given.values())):
            job.arrived.synchronize()
        return job

    def _submit_apart(
        self,
        given: dict[str, Any],
        feeds: dict[str, Feed],
        out: dict[str, Any],
        on_gpu: bool,
        count: int,
        batched: list[str],
    ) -> tuple[Job, list[str]]:
        """Runs each picture of a model that is fixed at batch 1 into its row of the results."""

        def picture(name: str, index: int) -> Feed:
            feed = feeds[name]
            if not count:  # One blank picture shows the results' shapes.
                return np.zeros((1, *feed.shape[1:]), self._specs[name].dtype)
            if isinstance(feed, Produced):
                if len(given[name].items) != count:
                    raise InputError("the model is fixed at batch 1, so each item must give one picture")
                return self._produced(self._specs[name], given[name]._replace(items=[given[name].items[index]]))
            return _row(feed, index)

        jobs: list[Job] = []
        for index in range(count or 1):
            one = feeds | {name: picture(name, index) for name in batched}
            program = self._find(self._programs, one)
            if not index:
                ports = program.plan.outputs
                stacked = {p.name: TensorSpec(p.name, p.dtype, (count, *p.shape[1:])) for p in ports}
                signature.check_out(out, stacked)
                out = {name: out[name] if name in out else self._empty(s, on_gpu) for name, s in stacked.items()}
            for port in program.plan.outputs:
                signature.check_stacking(port.name, port.shape, out[port.name].shape)
            targets = {name: _row(array, index) for name, array in out.items()} if count else {}
            jobs.append(submit(program, self._copies, one, targets, False))
            jobs[-1].borrowed.append(out)
            if len(jobs) > SLOTS:
                jobs.pop(0).wait()
        last = jobs[-1]
        results = {
            name: GpuArray(x.shape, x.dtype, self._gpu, x._address, x._owner, last.done) if _is_gpu(x) else x
            for name, x in out.items()
        }
        return Job(self._gpu, last.arrived, last.done, results, None, jobs), list(results)

    def _empty(self, spec: TensorSpec, on_gpu: bool) -> Any:
        shape: Shape = spec.declared or ()
        if not on_gpu:
            return np.empty(shape, spec.dtype)
        block = Allocation(self._copies.up, int(np.prod(shape)) * spec.dtype.itemsize)
        return GpuArray(shape, spec.dtype, self._gpu, block.address, block)


def converter(source: np.dtype[Any], target: np.dtype[Any], order: tuple[int, ...]) -> Any:
    """The graph from "x" to "y" that changes an array's type and the order of its axes."""
    b = Builder()
    return b.build({"y": b.transpose(b.cast(b.input("x", None, source), target), order)})


def _is_gpu(array: Any) -> bool:
    return isinstance(array, GpuArray)


def _row(array: Any, index: int) -> Any:
    return rows(array, index, 1) if _is_gpu(array) else array[index : index + 1]
