"""`load` and `Net`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from weldnn import formats, signature
from weldnn.compiler.backend import Backend, Options, Program, Timings, open_backend
from weldnn.compiler.programs import Programs
from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.types import Array, TensorSpec

Inputs = ArrayLike | Mapping[str, ArrayLike]


class Net:
    """A network that is ready to run. `load` makes one. Threads may share it; their runs take turns."""

    def __init__(self, graph: Graph, backend: Backend, precision: str) -> None:
        self.device: str = backend.name
        """Where it really runs."""
        self.precision = precision
        self.inputs: list[TensorSpec] = list(graph.specs.values())
        self.metadata: dict[str, str] = dict(graph.metadata)
        self._graph, self._programs = graph, Programs(graph, backend)
        self._lock, self._closed = threading.Lock(), False
        self._checked: tuple[Any, ...] | None = None

    @functools.cached_property
    def outputs(self) -> list[TensorSpec]:
        return signature.output_specs(self._graph)

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """Takes an array, or a dict of them by input name. The results are the caller's, in the order of `outputs`."""
        feeds = signature.as_feeds(self._graph.specs, inputs)
        shapes = tuple([array.shape for array in feeds.values()])
        if shapes != self._checked:
            if apart := signature.pictures_apart(self._graph.specs, dict(zip(feeds, shapes, strict=True))):
                return self._run_apart(feeds, *apart)
            self._checked = shapes
        with self._lock:
            return self._program(feeds).run(feeds)

    def profile(self, inputs: Inputs) -> Timings:
        """For each step in order: the names of the layers that it computes, and its seconds when run alone."""
        feeds = signature.as_feeds(self._graph.specs, inputs)
        if signature.pictures_apart(self._graph.specs, {name: array.shape for name, array in feeds.items()}):
            raise InputError("the model is fixed at batch 1, so profile it with one picture")
        with self._lock:
            return self._program(feeds).profile(feeds)

    def close(self) -> None:
        """Gives back the device's memory. Results stay valid."""
        with self._lock:
            self._closed = True
            self._programs.close()

    def __enter__(self) -> Net:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weldnn.Net on {self.device} in {self.precision}: {', '.join(map(str, self.inputs))}>"

    def _program(self, feeds: Mapping[str, Array]) -> Program:
        if self._closed:
            raise InputError("the network is closed")
        try:
            return self._programs.find(feeds)
        except ModelError as error:
            shapes = ", ".join(f"{name!r} of shape {array.shape}" for name, array in feeds.items())
            raise InputError(f"the model cannot run on input {shapes}: {error}") from None

    def _run_apart(self, feeds: dict[str, Array], count: int, batched: list[str]) -> dict[str, Array]:
        if count == 0:  # One blank picture shows the results' shapes.
            feeds = feeds | {name: np.zeros((1, *feeds[name].shape[1:]), feeds[name].dtype) for name in batched}
        runs = [self.run(feeds | {name: feeds[name][i : i + 1] for name in batched}) for i in range(count or 1)]
        for name, first in runs[0].items():
            if first.shape[:1] != (1,) or any(run[name].shape != first.shape for run in runs):
                raise InputError(
                    f"the model is fixed at batch 1 and its output {name!r} of shape {first.shape} "
                    "cannot be stacked, so run the pictures one at a time"
                )
        return {name: np.concatenate([run[name] for run in runs])[:count] for name in runs[0]}


def load(
    model: Any,
    weights: Any = None,
    *,
    device: str = "auto",
    precision: str = "fp32",
    outputs: Iterable[str] | None = None,
    shapes: signature.ShapesArgument | None = None,
    tune: bool = False,
    keep_fp32: Iterable[str] = (),
) -> Net:
    """Reads a model and prepares it.

    Args:
        model: A path (.onnx, .cfg, .prototxt), the bytes of such a file, an `onnx.ModelProto` or a built graph.
        weights: For Darknet and Caffe, the path or bytes of the weights, or "random" for seeded random ones.
        device: "cuda", "cuda:N", "cpu" or "interpret". "auto" is the GPU, or else the CPU with a warning.
        precision: "fp32", "tf32", "fp16" or "bf16". Inputs and results have the model's types whichever it is.
        outputs: The tensors to return, inner ones too.
        shapes: Input shapes to prepare now, each a shape or a dict of them by name. They may override declared ones.
        tune: Times candidate kernels for `shapes`, or for the declared shape. The result is cached on disk.
        keep_fp32: Layers or tensors that stay in float32 in half precision.
    """
    graph = formats.read(model, weights)
    options = Options(precision, _layers(graph, _names(keep_fp32)))
    if outputs is not None:
        graph = graph.select(_names(outputs))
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
    net = Net(graph, open_backend(device, options), precision)
    for entry in wanted:
        net._programs.prepare(entry, tune)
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
