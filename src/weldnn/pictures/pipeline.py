"""What the tasks share: pictures to batches, and those through the preprocessing and the network."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

import numpy as np

from weldnn.devices.opening import find_gpu
from weldnn.errors import InputError
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.ops.heads import Apply
from weldnn.graph.ops.preprocessing import COLUMNS, Prepare, Preprocessing, completed, input_size, stated
from weldnn.graph.scales import Scales
from weldnn.graph.trace import Tracer
from weldnn.graph.types import BOOL, INT64, Array, Shape, TensorSpec
from weldnn.net import load
from weldnn.net.network import READ_AHEAD, overlapped
from weldnn.net.signature import admit_shapes, is_on_gpu
from weldnn.pictures.calibrating import inputs_of, scales_of
from weldnn.pictures.model import Model, preceded_by
from weldnn.pictures.pixels import Encoded, Picture
from weldnn.pictures.runner import SIDES, TABLE, Runner
from weldnn.pictures.sources import GpuPictures, Item
from weldnn.pictures.stated import Sizing

Result = TypeVar("Result")

DECODERS = "auto", "cpu"
_CPU_BATCH, _MOST_BATCH, _MOST_BATCH_PIXELS = 8, 128, 128 * 224 * 224
_BYTES_FOR_A_PIXEL = 2500
"""Of the GPU's memory, in choosing a batch: about twice what a wide U-Net takes in float32."""


def whole_number(value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")
    return int(value)


def opened(
    model: Any, weights: Any, preprocessing: Preprocessing | None, options: dict[str, Any], tiles: bool = False
) -> Model:
    """Reads the model, and takes out of `load`'s options those that it has then dealt with."""
    if not isinstance(preprocessing, Preprocessing | None):
        raise InputError(f"preprocessing must be a weldnn.vision.Preprocessing, not {preprocessing!r}")
    if "shapes" in options:
        raise InputError("in place of shapes, give Preprocessing(size=...) and batch")
    outputs = options.pop("outputs", None)
    if not isinstance(model, Model):
        model = Model(model, weights, outputs, preprocessing and preprocessing.size)
    if not tiles:
        model.require_size()
    return model


class Ending:
    """A model's graph, and the steps from its outputs to a pipeline's."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.outputs = graph, graph.outputs
        self.steps: list[tuple[Callable[..., Any], tuple[Value, ...], tuple[Value, ...]]] = []

    def add(self, function: Callable[..., Any], inputs: Iterable[Value], *names: str) -> tuple[Value, ...]:
        """The function takes a tracer, the table, the input's size and these values. Its results become the outputs."""
        self.outputs = {name: Value(None, name) for name in names}
        self.steps.append((function, tuple(inputs), results := tuple(self.outputs.values())))
        return results


def _step(function: Callable[..., Any], size: Shape, sides: int, b: Tracer, table: Value, *inputs: Value) -> Any:
    return function(b, table, input_size(size, inputs[:sides]), *inputs[sides:])


class Pipeline(ABC, Generic[Result]):
    """The network reads its pictures through a table of addresses and sizes, so one plan serves any sizes."""

    labels: tuple[str, ...] = ()
    """A name for each class."""
    _fields: tuple[str, ...] = ()
    """Those of its records' keys that not every table of records has."""
    _most_batch = _MOST_BATCH
    """In a batch that is not given. It is less where results are large."""
    _sizing: Sizing | None = None
    """If the input's size follows the picture's."""
    _tiles = False

    def __init__(
        self,
        model: Model,
        ending: Ending | Graph,
        given: Preprocessing | None,
        implied: Preprocessing,
        batch: int | None,
        decoder: str = "auto",
        **options: Any,
    ) -> None:
        size: Any = model.size
        given = given or Preprocessing()
        if not self._tiles:
            self._sizing = model.sizing if given.fit in (None, model.stated.preprocessing.fit) else None
        self.preprocessing = replace(completed(given, model.stated.preprocessing, implied), size=size)
        """With every field filled in."""
        if model.channels == 1 and any(np.size(stated(self.preprocessing)[name]) > 1 for name in ("mean", "std")):
            raise InputError("the model takes grey pictures, so mean and std must be one number each")
        if decoder not in DECODERS:
            raise InputError(f"decoder {decoder!r} is none of {', '.join(DECODERS)}")
        wanted = None if batch is None else whole_number(batch, "batch")
        gpu = find_gpu(device := options.get("device", "auto"))
        options["device"] = gpu.device if gpu else "cpu" if device == "auto" else device
        if model.counted or (self._sizing and not self._tiles):
            wanted = 1
        # A model that is fixed at one picture takes more only if its graph keeps them apart.
        _, shapes = admit_shapes(
            model.graph, {model.input.name: model.shape(wanted or min(_best_batch(gpu, size), self._most_batch))}
        )
        self._model, self.batch = model, shapes[model.input.name][0]
        if not isinstance(pictures := options.get("calibration"), Scales | None):
            inputs = inputs_of(pictures, model, self.preprocessing, options["device"])
            options["calibration"] = scales_of(model, inputs, options)
        if engine := model.engine:
            own = engine.options.in_precision(options.get("precision"))
            options["calibration"] = options.get("calibration") or own.scales
            options["precision"] = own.precision
            options["keep_fp32"] = options.get("keep_fp32") or engine.options.keep_fp32
            options["tune"] = options.get("tune") or any(entry.tuned for entry in engine.prepared)
        graph = self._from_table(ending if isinstance(ending, Ending) else Ending(ending))
        usual = dict(zip(graph.specs, [(self.batch, COLUMNS), size[:1], size[1:]], strict=False))
        # Which size the pictures will bring is not known yet, so one is prepared only to be tuned.
        self._net = load(graph, shapes=[usual] if options.get("tune") or not self._sizing else [], **options)
        self.device = self._net.device
        self._runner = Runner(
            self._net, gpu, self.batch, self.preprocessing, self._sizing, decoder != "cpu", self._results
        )
        if self._most_batch < _MOST_BATCH:  # A group's results are all held at once.
            self._runner.decoded_at_once = self.batch

    @overload
    def __call__(self, pictures: Picture) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Result]: ...

    def __call__(self, pictures: Any) -> Result | list[Result]:
        """One picture gives one result. Several, or an array (pictures, height, width, channels), give a list."""
        return self._begin(pictures)()

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """What a call gives for each item, in order. As in `Net.map`, copies and transfers overlap the computing."""
        if isinstance(batches, str | Encoded) or not np.iterable(batches):
            raise InputError(f"map takes an iterable of pictures or of batches, not {type(batches).__name__}")
        return overlapped(map(self._begin, batches), READ_AHEAD if self._runner.gpu else 0)

    def close(self) -> None:
        """Gives back the device's memory. Results stay valid."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, pictures: Any) -> Callable[[], Any]:
        one, results, pending = _is_one(pictures), list[Any](), deque[Callable[[], list[Any]]]()
        runner = self._runner
        for group in runner.grouped(runner.read([pictures], alone=True) if one else self._items(pictures)):
            if (placed := runner.place(group)).faults:
                raise next(iter(placed.faults.values()))
            pending.append(runner.start(placed))
            if len(pending) > READ_AHEAD:
                results += pending.popleft()()

        def finish() -> Any:
            found = [*results, *itertools.chain.from_iterable(run() for run in pending)]
            return found[0] if one else found

        return finish

    def _items(self, pictures: Any) -> Iterable[Item]:
        if is_on_gpu(pictures):
            return [GpuPictures(pictures)] if pictures.shape[0] else []
        if isinstance(pictures, np.ndarray) and pictures.dtype == np.uint8 and pictures.size and pictures.shape[3] == 3:
            return (pictures[first : first + self.batch] for first in range(0, len(pictures), self.batch))
        return self._runner.read(pictures)

    def _from_table(self, ending: Ending) -> Graph:
        model, names = self._model, SIDES if self._sizing else ()
        specs = [TensorSpec(TABLE, INT64, (None, COLUMNS)), *(TensorSpec(name, BOOL, (None,)) for name in names)]
        inputs, graph = [Value(None, spec.name) for spec in specs], ending.graph
        for function, given, results in ending.steps:
            op = Apply(partial(_step, function, model.size, len(names)))
            graph = replace(graph, nodes=[*graph.nodes, Node(op, (*inputs, *given), results, ("results",))])
        self._whole = graph = replace(graph, outputs=ending.outputs)  # It holds the nodes that the values name.
        rounded = model.takes_rounded and not self._tiles
        prepare = Prepare(self.preprocessing, model.channels, model.channels_last, model.input.dtype, rounded)
        return preceded_by(graph, specs, inputs, {model.input.name: prepare})

    @abstractmethod
    def _results(self, outputs: dict[str, Array], table: Array) -> list[Result]:
        """A result for each of these rows, which are the first of a batch. One without a picture may get anything."""


def _best_batch(gpu: Any, size: tuple[int, int]) -> int:
    if not gpu:
        return _CPU_BATCH
    fitting = min(_MOST_BATCH_PIXELS, gpu.memory // _BYTES_FOR_A_PIXEL) // math.prod(size)
    return min(_MOST_BATCH, 1 << max(fitting.bit_length() - 1, 0))


def fields_of(pipeline: Pipeline[Any]) -> tuple[str, ...]:
    return pipeline._fields


def runner_of(pipeline: Pipeline[Any]) -> Runner:
    return pipeline._runner


def _is_one(pictures: Any) -> bool:
    if isinstance(pictures, np.ndarray) or is_on_gpu(pictures):
        return len(pictures.shape) != 4
    return isinstance(pictures, str | Encoded) or hasattr(pictures, "__dlpack__") or not np.iterable(pictures)
