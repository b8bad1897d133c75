"""`load` and `Net`."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from weldnn import formats, garbage, signature
from weldnn.compiler.backend import Backend, Options, Program, Timings, open_backend, start_opening
from weldnn.compiler.programs import Programs
from weldnn.engine.file import is_engine
from weldnn.errors import InputError
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.types import Array, TensorSpec

if TYPE_CHECKING:
    from weldnn.flow import Flow

Inputs = ArrayLike | Mapping[str, Any] | Any
"""An array on the host or, through DLPack, on the GPU; or a dict of them by input name."""

READ_AHEAD = 2
"""How many batches `map` has taken beyond the one whose result it gives."""


class Outline(NamedTuple):
    """What a network must know of its model before it reads the graph, which a saved engine may never need."""

    specs: dict[str, TensorSpec]
    output_names: list[str]
    metadata: dict[str, str]
    graph: Callable[[], Graph]
    has_graph: Callable[[], bool] = lambda: True
    """Whether the graph is in memory."""


class Net:
    """A network that is ready to run. `load` makes one. Threads may share it; their runs take turns."""

    def __init__(self, outline: Outline, backend: Backend, options: Options) -> None:
        self.device: str = backend.name
        """Where it really runs."""
        self.precision = options.precision
        self.inputs: list[TensorSpec] = list(outline.specs.values())
        self.metadata: dict[str, str] = dict(outline.metadata)
        self._specs, self._output_names, self._has_graph = outline.specs, outline.output_names, outline.has_graph
        self._options, self._programs = options, Programs(outline.graph, backend)
        self._on_gpu = self.device.startswith("cuda")
        self._flow: Flow | None = None
        self._lock, self._closed = threading.Lock(), False
        self._checked: tuple[Any, ...] | None = None
        _NETS.add(self)

    @functools.cached_property
    def outputs(self) -> list[TensorSpec]:
        return signature.output_specs(self._programs.graph())

    def run(self, inputs: Inputs, *, out: Any = None, stream: Any = None) -> dict[str, Any]:
        """Takes an array, or a dict of them by input name. The results are the caller's, in the order of `outputs`.

        Host arrays give NumPy arrays. If any input is a DLPack array on the GPU, so are the results.

        Args:
            out: A buffer for the result, or a dict of them by output name, on the host or the GPU.
            stream: A CUDA stream. The run comes after what is queued on it and before what follows, and the call does
                not wait for results that stay on the GPU. Without it, the results are complete on return.
        """
        feeds = signature.as_feeds(self._specs, inputs, self._on_gpu)
        if out is not None or stream is not None or any(type(x) is not np.ndarray for x in feeds.values()):
            return self._start(feeds, out, stream)()
        shapes = tuple([array.shape for array in feeds.values()])
        if shapes != self._checked:
            if apart := signature.pictures_apart(self._specs, dict(zip(feeds, shapes, strict=True))):
                return self._run_apart(feeds, *apart)
            self._checked = shapes
        with self._lock:
            return self._program(feeds).run(feeds)

    def map(self, batches: Iterable[Inputs]) -> Iterator[dict[str, Any]]:
        """What `run` gives for each batch, in order. On a GPU, copies and transfers overlap the computing.

        It reads at most two batches ahead, and is finished with each when it asks for the next. An error is raised in
        its batch's turn. The iterator may be dropped at any time.
        """
        if isinstance(batches, Mapping | str) or not hasattr(batches, "__iter__"):
            raise InputError(f"map takes an iterable of batches, not {type(batches).__name__}")
        return self._overlapped(iter(batches)) if self._on_gpu else (self.run(batch) for batch in batches)

    def profile(self, inputs: Inputs) -> Timings:
        """For each step in order: the names of the layers that it computes, and its seconds when run alone."""
        feeds = signature.as_feeds(self._specs, inputs)
        if signature.pictures_apart(self._specs, {name: array.shape for name, array in feeds.items()}):
            raise InputError("the model is fixed at batch 1, so profile it with one picture")
        with self._lock:
            return self._program(feeds).profile(feeds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an engine, which `load` opens: the graph, the weights and, on a GPU, the prepared shapes' plans."""
        from weldnn.engine.saved import save

        with self._lock:
            self._check_open()
            save(path, self._programs.graph(), self.outputs, self._options, self._programs.prepared(), self._on_gpu)

    def close(self) -> None:
        """Gives back the device's memory and the weights. Results stay valid."""
        with self._lock:
            was_open, self._closed = not self._closed, True
            self._programs.close()
            if self._flow:
                self._flow.close()
                self._flow = None
            if was_open and self._has_graph() and garbage.is_due(self._programs.graph()):
                self.outputs = self.outputs  # It is worked out while there is a graph.
                del self._has_graph, self._programs.graph  # The last references to it.
                gc.collect()

    def __enter__(self) -> Net:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weldnn.Net on {self.device} in {self.precision}: {', '.join(map(str, self.inputs))}>"

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[None]:
        """A load that fails leaves nothing on the device."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("the network is closed")

    def _program(self, feeds: Mapping[str, Array]) -> Program:
        self._check_open()
        return self._programs.find(feeds)

    def _open_flow(self) -> Flow:
        self._check_open()
        if not self._on_gpu:
            raise InputError(f"a network on {self.device} cannot feed one on a GPU")
        if not self._flow:
            from weldnn.flow import Flow

            self._flow = Flow(self)
        return self._flow

    def _start(self, feeds: dict[str, Any], out: Any = None, stream: Any = None) -> Callable[[], dict[str, Any]]:
        """Begins a run, and gives the function that finishes it."""
        out = {} if out is None else signature.as_out(self._output_names, out)
        handle = None if stream is None else signature.as_stream(stream)
        if self._on_gpu:
            with self._lock:
                return self._open_flow().start(feeds, out, handle)
        buffers = {name: signature.host_buffer(name, buffer) for name, buffer in out.items()}
        results = self.run(feeds)
        signature.check_out(buffers, results)
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        return lambda: results | out

    def _overlapped(self, batches: Iterator[Inputs]) -> Iterator[dict[str, Any]]:
        queued: deque[Callable[[], dict[str, Any]]] = deque()
        failure = None
        while True:
            try:
                queued.append(self._start(signature.as_feeds(self._specs, next(batches), deferring=True)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if len(queued) > READ_AHEAD:
                yield queued.popleft()()
        while queued:
            yield queued.popleft()()
        if failure:
            raise failure

    def _run_apart(self, feeds: dict[str, Array], count: int, batched: list[str]) -> dict[str, Array]:
        if count == 0:  # One blank picture shows the results' shapes.
            feeds = feeds | {name: np.zeros((1, *feeds[name].shape[1:]), feeds[name].dtype) for name in batched}
        runs = [self.run(feeds | {name: feeds[name][i : i + 1] for name in batched}) for i in range(count or 1)]
        for run in runs:
            for name, array in run.items():
                signature.check_stacking(name, array.shape, runs[0][name].shape)
        return {name: np.concatenate([run[name] for run in runs])[:count] for name in runs[0]}


_NETS: weakref.WeakSet[Net] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """The thread that held a lock does not exist in the child."""
    for net in _NETS:
        net._lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_after_fork)


def load(
    model: Any,
    weights: Any = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    outputs: Iterable[str] | None = None,
    shapes: signature.ShapesArgument | None = None,
    tune: bool = False,
    keep_fp32: Iterable[str] = (),
) -> Net:
    """Reads a model and prepares it.

    Args:
        model: A path (.onnx, .cfg, .prototxt, an engine), such a file's bytes, an `onnx.ModelProto` or a built graph.
        weights: For Darknet and Caffe, the path or bytes of the weights, or "random" for seeded random ones.
        device: "cuda", "cuda:N", "cpu" or "interpret". "auto" is the GPU, or else the CPU with a warning.
        precision: "fp32", "tf32", "fp16" or "bf16"; by default an engine's own, and else "fp32". Inputs and results
            have the model's types whichever it is.
        outputs: The tensors to return, inner ones too.
        shapes: Input shapes to prepare now, each a shape or a dict of them by name. They may override declared ones.
        tune: Times candidate kernels for `shapes`, or for the declared shape. The result is cached on disk.
        keep_fp32: Layers or tensors that stay in float32 in half precision.
    """
    start_opening(device)
    chosen, kept = None if outputs is None else _names(outputs), _names(keep_fp32)
    if is_engine(model):
        from weldnn.engine.loading import load_engine

        return load_engine(model, weights, device, precision, chosen, shapes, tune, kept)
    options = Options("fp32" if precision is None else precision)
    return from_graph(formats.read(model, weights), device, options, chosen, shapes, tune, kept)


def from_graph(
    graph: Graph,
    device: str,
    options: Options,
    outputs: list[str] | None,
    shapes: signature.ShapesArgument | None,
    tune: bool,
    keep_fp32: list[str],
) -> Net:
    options = Options(options.precision, options.keep_fp32 | _layers(graph, keep_fp32))
    if outputs is not None:
        graph = graph.select(outputs)
        if not graph.outputs:
            raise InputError("outputs names no tensor")
    wanted = []
    if shapes is not None:
        for entry in signature.as_shapes(graph.specs, shapes):
            graph, admitted = signature.admit_shapes(graph, entry)
            wanted.append(admitted)
    elif (declared := signature.declared_shapes(graph.specs)) is not None:
        wanted.append(declared)
    elif tune:
        raise InputError(
            f"tune=True needs shapes=, since sizes are free in {', '.join(map(str, graph.specs.values()))}"
        )
    outline = Outline(graph.specs, list(graph.outputs), graph.metadata, lambda: graph)
    net = Net(outline, open_backend(device, options), options)
    with net._preparing():
        for entry in wanted:
            net._programs.prepare(entry, tune)
        if net.device != "cpu" and not any(prepared.program for prepared in net._programs.prepared()):
            from weldnn.compiler.rehearsal import rehearse

            if sample := next(iter(wanted or signature.sample_shapes(graph.specs)), None):
                rehearse(graph, sample, options)
    return net


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _layers(graph: Graph, names: list[str]) -> frozenset[str]:
    """The names of the nodes that these layers or tensors stand for."""
    if not names:
        return frozenset()
    known = {name: value.node.names if value.node else () for name, value in (graph.tensors | graph.outputs).items()}
    known |= {name: (name,) for node in graph.nodes for name in node.names}
    for name in names:
        if name not in known:
            raise InputError(f"keep_fp32: the model has no layer or tensor named {name!r}{suggestion(name, known)}")
    return frozenset(layer for name in names for layer in known[name])
