"""`Net` and `Layer`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.dnn._arguments import as_array, as_number, as_scalar, vector
from weldnn.dnn._catalog import INPUT_LAYER, Catalog
from weldnn.dnn._errors import not_offered, public
from weldnn.dnn._runner import Runner
from weldnn.dnn._targets import check_backend, device_and_precision, on_chosen_gpu
from weldnn.errors import InputError
from weldnn.graph.core import suggestion
from weldnn.graph.types import Array, stated

_TICKS_PER_SECOND = 1e9
"""What `cv2.getTickFrequency()` is on Linux."""


def _as_blob(array: Array, name: str) -> Array:
    """OpenCV 4 gives float32 whatever type the model states."""
    blob = array.astype(np.float32, copy=False)
    if array.dtype.kind in "iu" and not np.array_equal(blob, array):
        message = f"{name!r} has integers that are rounded to float32, as in OpenCV; weldnn.load gives them exactly"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return blob


def _weights(blob: Array) -> Array:
    return blob.astype(np.float32) if blob.dtype.kind == "f" else blob.copy()


class Partial:
    """A class with only some of its OpenCV namesake's members."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise not_offered(f"{type(self).__name__}.{name}")


class Layer(Partial):
    """A layer of a network, from `Net.getLayer`."""

    def __init__(self, catalog: Catalog, layer: str | int) -> None:
        self._catalog, self._layer = catalog, catalog.find(layer)
        self.name, self.type = self._layer.name, self._layer.type

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of the weights. Assign a list to replace them."""
        return tuple(map(_weights, self._layer.blobs))

    @blobs.setter
    @public
    def blobs(self, blobs: Sequence[Any]) -> None:
        self._catalog.assign(self._layer, blobs)

    @public
    def outputNameToIndex(self, outputName: str) -> int:
        if self.name != INPUT_LAYER:
            return 0
        inputs = list(self._catalog.outline.inputs)
        return inputs.index(outputName) if outputName in inputs else -1


class Net(Partial):
    """A network from one of the `readNet` functions. It takes the GPU unless a target says otherwise."""

    def __init__(self) -> None:
        self._read: Catalog | None = None
        self._place = "auto", "fp32"
        self._runner: Runner | None = None
        self._feeds: dict[str, Array] = {}

    @property
    def _catalog(self) -> Catalog:
        if self._read is None:
            raise InputError("the network is empty: make one with readNet")
        return self._read

    def empty(self) -> bool:
        return self._read is None

    @public
    def setPreferableBackend(self, backendId: int) -> None:
        """The target alone chooses the device."""
        check_backend(backendId)

    @public
    def setPreferableTarget(self, targetId: int) -> None:
        place = device_and_precision(targetId)
        if place != self._place:
            self._place = place
            self._release()

    def enableFusion(self, fusion: bool) -> None:
        """Has no effect: a layer that is asked for always gives its own output."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Has no effect: no convolution uses Winograd's method."""

    @public
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = None) -> None:
        """Copies (blob - mean) * scalefactor to the input of this name, or to the first."""
        specs = self._catalog.outline.specs
        name = name or next(iter(specs), "")
        if name not in specs:
            raise InputError(f"the network has no input {name!r}, only {list(specs)}{suggestion(name, specs)}")
        array, scale, means = as_array(blob, "blob"), as_number(scalefactor, "scalefactor"), as_scalar(mean, "mean")
        if any(means) and (array.ndim < 2 or array.shape[1] > len(means)):
            raise InputError(f"a mean needs a blob of at most {len(means)} channels, not of shape {array.shape}")
        adjusted = any(means) or scale != 1
        dtype = specs[name].dtype
        if adjusted:
            dtype = np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.float32)
        elif dtype.kind != "f":  # Whole numbers may come as floats. What does not fit is refused when it is run.
            with np.errstate(invalid="ignore"):
                dtype = dtype if np.array_equal(array.astype(dtype), array) else array.dtype
        held = self._feeds.get(name)
        if held is None or held.shape != array.shape or held.dtype != dtype:
            held = np.empty(array.shape, dtype)
            self._feeds = self._feeds | {name: held}  # The runner may still profile the old ones.
        np.copyto(held, array, casting="unsafe")
        if any(means):
            held -= np.reshape(means[: held.shape[1]], (-1, *[1] * (held.ndim - 2))).astype(dtype)
        if scale != 1:
            held *= scale

    @public
    def forward(self, outputName: Any = None, outputBlobs: Any = None, *, outBlobNames: Any = None) -> Any:
        """One layer's output as an array, by default the last layer's. For a list of names, a tuple of arrays."""
        if isinstance(outputBlobs, str):  # OpenCV's forward(outputBlobs, outputName) gives all that a layer has.
            return self.forwardAndRetrieve([outputBlobs])[0]
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self._run([self._catalog.tensors(names or self._catalog.last)[0]])[0]
        return tuple(self._run([tensors[0] for tensors in self._tensors(names)]))

    @public
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All the outputs of each of these layers."""
        groups = self._tensors(outBlobNames)
        results = iter(self._run([tensor for group in groups for tensor in group]))
        return tuple(tuple(next(results) for _ in group) for group in groups)

    @public
    def getPerfProfile(self) -> tuple[int, Array]:
        """The ticks of the latest `forward`, in all and for each layer. Fused layers count towards their first."""
        catalog = self._catalog
        timings = self._runner.timings() if self._runner else []
        ids: dict[str, int] = {}
        for id, layer in enumerate(catalog.layers):
            for value in filter(None, map(catalog.outline.tensors.get, layer.outputs)):
                ids = dict.fromkeys(value.node.names if value.node else (), id) | ids
        ticks = np.zeros(len(catalog.layers))
        for names, seconds in timings:
            ticks[min((ids[name] for name in names if name in ids), default=0)] += round(seconds * _TICKS_PER_SECOND)
        return int(ticks.sum()), ticks[1:]

    @public
    def getLayerNames(self) -> tuple[str, ...]:
        """Ids start at 1."""
        return () if self.empty() else tuple(layer.name for layer in self._catalog.layers[1:])

    @public
    def getLayerId(self, layer: str) -> int:
        return -1 if self.empty() else self._catalog.ids.get(layer, -1)

    @public
    def getLayer(self, layerId: Any = None, *, layerName: str | None = None) -> Layer:
        return Layer(self._catalog, layerId if layerName is None else layerName)

    @public
    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._catalog.layers}))

    @public
    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._catalog.layers)

    @public
    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return self._catalog.unconnected

    @public
    def getUnconnectedOutLayers(self) -> Any:
        return vector([self._catalog.ids[name] for name in self._catalog.unconnected], np.int32)

    @public
    def getParam(self, layer: Any, numParam: int = 0) -> Array:
        return _weights(self._blobs(layer, numParam)[numParam])

    @public
    def setParam(self, layer: Any, numParam: int, blob: Any) -> None:
        blobs = self._blobs(layer, numParam)
        self.getLayer(layer).blobs = [*blobs[:numParam], blob, *blobs[numParam + 1 :]]

    def _blobs(self, layer: Any, index: int) -> list[Array]:
        found = self._catalog.find(layer)
        if index not in range(len(found.blobs)):
            raise InputError(f"layer {found.name!r} has {len(found.blobs)} blobs, and no blob {index!r}")
        return found.blobs

    def _tensors(self, names: Any) -> list[tuple[str, ...]]:
        listed: list[Any] = list(names) if np.iterable(names) and not isinstance(names, str) else [None]
        if not all(isinstance(name, str) for name in listed):
            raise InputError(f"expected a layer's name or a list of names, not {names!r}")
        return [self._catalog.tensors(name) for name in listed or [self._catalog.last]]

    def _run(self, tensors: list[str]) -> list[Array]:
        self._catalog.settle()
        graph = self._catalog.graph
        if missing := [name for name in stated(graph.specs) if name not in self._feeds]:
            raise InputError(f"input {missing[0]!r} is not set: call setInput before forward")
        if self._runner is None or self._runner.graph is not graph:
            self._release()
            self._runner = Runner(graph, on_chosen_gpu(self._place[0]), self._place[1])
        results = self._runner.run(tuple(dict.fromkeys(tensors)), self._feeds)
        results = {name: _as_blob(array, name) for name, array in results.items()}
        arrays = [results[name].copy() if name in tensors[:i] else results[name] for i, name in enumerate(tensors)]
        if self._catalog.format == "darknet":  # Rows of boxes, its only tensors of rank 3, have no batch axis of 1.
            return [array[0] if array.ndim == 3 and len(array) == 1 else array for array in arrays]
        return arrays

    def _release(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None
