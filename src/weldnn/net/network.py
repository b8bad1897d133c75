"""`Net`."""

from __future__ import annotations

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from weldnn.devices.base import Device, Program, Timings
from weldnn.engine.saved import Engine, save
from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.types import RUN, Array, TensorSpec, stated
from weldnn.net import signature
from weldnn.net.programs import Programs
from weldnn.net.turns import Turns

if TYPE_CHECKING:
    from weldnn.net.queue import RunQueue

Inputs = ArrayLike | Mapping[str, Any] | Any
"""An array on the host or, through DLPack, on the GPU; or a dict of them by input name."""

T = TypeVar("T")

READ_AHEAD = 2
"""How many batches `map` has taken beyond the one whose result it gives."""


class Net:
    """A network that is ready to run. `load` makes one. Threads may share it; their runs take turns."""

    def __init__(self, model: Graph | Engine, device: Device, options: Options) -> None:
        self.device: str = device.name
        """Where it really runs."""
        self.precision = options.precision
        self.inputs: list[TensorSpec] = list(stated(model.specs).values())
        self.metadata: dict[str, str] = dict(model.metadata)
        self._specs, self._turns = model.specs, Turns()
        if isinstance(model, Engine):  # Its graph may never be needed.
            self.outputs, self._output_names = model.outputs, [spec.name for spec in model.outputs]
        else:
            self._output_names = list(model.outputs)
        given = model.outputs if isinstance(model, Engine) else map(model.output_specs.get, model.outputs)
        self._sequences = [spec.name for spec in given if spec and spec.is_sequence]
        self._runs = itertools.count() if RUN.name in model.specs else None
        graph = (lambda: model.graph) if isinstance(model, Engine) else lambda: model
        self._options, self._programs = options, Programs(graph, device, self._turns)
        self._on_gpu = self.device.startswith("cuda")
        self._queue: RunQueue | None = None
        self._checked: tuple[Any, ...] | None = None

    @functools.cached_property
    def outputs(self) -> list[TensorSpec]:
        return signature.output_specs(self._programs.graph())

    def run(self, inputs: Inputs, *, out: Any = None, stream: Any = None) -> dict[str, Any]:
        """Takes an array, or a dict of them by input name. The results are the caller's, in the order of `outputs`.

        Host arrays give NumPy arrays. If any input is a DLPack array on the GPU, so are the results. A sequence is a
        list of arrays.

        Args:
            out: A buffer for the result, or a dict of them by output name, on the host or the GPU.
            stream: A CUDA stream. The run comes after what is queued on it and before what follows, and the call does
                not wait for results that stay on the GPU. Without it, the results are complete on return.
        """
        feeds = self._feeds(inputs)
        if (
            out is None
            and stream is None
            and not self._sequences
            and all(type(x) is np.ndarray for x in feeds.values())
        ):
            return self._run(feeds)
        return self._start(feeds, out, stream)()

    def map(self, batches: Iterable[Inputs]) -> Iterator[dict[str, Any]]:
        """What `run` gives for each batch, in order. On a GPU, copies and transfers overlap the computing.

        It reads at most two batches ahead, and is finished with each when it asks for the next. An error is raised in
        its batch's turn. The iterator may be dropped at any time.
        """
        if isinstance(batches, Mapping | str) or not hasattr(batches, "__iter__"):
            raise InputError(f"map takes an iterable of batches, not {type(batches).__name__}")
        if not self._on_gpu:
            return (self.run(batch) for batch in batches)
        return overlapped(self._start(self._feeds(batch), read_now=True) for batch in batches)

    def profile(self, inputs: Inputs) -> Timings:
        """For each step in order: the names of the layers that it computes, and its seconds when run alone."""
        feeds = signature.as_feeds(self._specs, inputs)
        if signature.pictures_apart(self._specs, {name: array.shape for name, array in feeds.items()}):
            raise InputError("the model is fixed at batch 1, so profile it with one picture")
        timings: Timings = []

        def run(program: Program, given: Mapping[str, Array]) -> dict[str, Array]:
            timings.extend(program.profile(given))
            return program.run(given)

        with self._turns.running:
            if not (entry := self._programs.find(feeds)).stage and entry.program:
                return entry.program.profile(feeds)
            self._programs.run(feeds, run)
        return timings

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an engine, which `load` opens: the graph, the weights and, on a GPU, the prepared shapes' plans."""
        with self._turns.running:
            self._turns.check_open()
            programs, stages = self._programs, self._programs.stages() if self._on_gpu else None
            save(path, programs.graph(), self.outputs, self._options, programs.prepared(), stages)

    def close(self) -> None:
        """Gives back the device's memory and the weights. Results stay valid."""
        with self._turns.planning, self._turns.running:
            was_open, self._turns.closed = not self._turns.closed, True
            self._programs.close()
            if self._queue:
                self._queue.close()
                self._queue = None
            if self._on_gpu:
                self._programs.device.workspace.close()  # type: ignore[attr-defined]
            if was_open:
                self.outputs = self.outputs  # It is worked out while there is a graph.
                del self._programs.graph

    def __enter__(self) -> Net:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weldnn.Net on {self.device} in {self.precision}: {', '.join(map(str, self.inputs))}>"

    def _open_queue(self) -> RunQueue:
        with self._turns.running:
            self._turns.check_open()
            if not self._queue:
                from weldnn.net.queue import RunQueue

                self._queue = RunQueue(self._specs, self._programs)
            return self._queue

    def _feeds(self, inputs: Inputs) -> dict[str, Any]:
        feeds = signature.as_feeds(self._specs, inputs, self._on_gpu)
        if self._runs:  # Pictures that run apart are a run each.
            shapes = {name: tuple(x.shape) for name, x in feeds.items() if hasattr(x, "shape")}
            count, _ = signature.pictures_apart(self._specs, shapes) or (1, [])
            feeds[RUN.name] = np.fromiter(self._runs, RUN.dtype, count).reshape(count, 1)
        return feeds

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        shapes = tuple([array.shape for array in feeds.values()])
        if shapes != self._checked:
            if apart := signature.pictures_apart(self._specs, dict(zip(feeds, shapes, strict=True))):
                return self._run_apart(feeds, *apart)
            self._checked = shapes
        with self._turns.running:
            if not self._on_gpu:
                return self._programs.run(feeds)
            if not (entry := self._programs.find(feeds)).stage and entry.program:
                return entry.program.run(feeds)
        return self._begin(feeds, {})()

    def _start(
        self, feeds: dict[str, Any], out: Any = None, stream: Any = None, read_now: bool = False
    ) -> Callable[[], dict[str, Any]]:
        """Begins a run, and gives the function that finishes it."""
        out = {} if out is None else signature.as_out(self._output_names, out)
        handle = None if stream is None else signature.as_stream(stream)
        if not self._sequences:
            return self._begin(feeds, out, handle, read_now)
        for name in out.keys() & self._sequences:
            raise InputError(f"out: output {name!r} is a sequence, which takes no buffer")
        finish = self._begin(feeds, out, handle, read_now)
        return lambda: signature.as_results(self.outputs, finish())

    def _begin(
        self, feeds: dict[str, Any], out: dict[str, Any], stream: int | None = None, read_now: bool = False
    ) -> Callable[[], dict[str, Any]]:
        if self._on_gpu:
            return (self._queue or self._open_queue()).start(feeds, out, stream, read_now)
        buffers = {name: signature.host_buffer(name, buffer) for name, buffer in out.items()}
        results = self._run(feeds)
        signature.check_out(buffers, results)
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        return lambda: results | out

    def _run_apart(self, feeds: dict[str, Array], count: int, batched: list[str]) -> dict[str, Array]:
        if count == 0:  # One blank picture shows the results' shapes.
            feeds = feeds | {name: np.zeros((1, *feeds[name].shape[1:]), feeds[name].dtype) for name in batched}
        runs = [self._run(feeds | {name: feeds[name][i : i + 1] for name in batched}) for i in range(count or 1)]
        for run in runs:
            for name, array in run.items():
                signature.check_stacking(name, array.shape, runs[0][name].shape)
        return {name: np.concatenate([run[name] for run in runs])[:count] for name in runs[0]}


def start(net: Net, feeds: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Begins a run on inputs that weldnn has made, and gives the function that finishes it."""
    return net._start(feeds)


def overlapped(started: Iterator[Callable[[], T]], ahead: int = READ_AHEAD) -> Iterator[T]:
    """Finishes each piece of work when so many more have been started. An error is raised in its turn."""
    queued: deque[Callable[[], T]] = deque()
    failure = None
    while True:
        try:
            queued.append(next(started))
        except StopIteration:
            break
        except Exception as error:
            failure = error
            break
        if len(queued) > ahead:
            yield queued.popleft()()
    while queued:
        yield queued.popleft()()
    if failure:
        raise failure
