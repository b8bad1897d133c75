"""Running a float model on sample inputs, to find the scales of an 8-bit precision."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from weldnn.calibration.choosing import Choice
from weldnn.calibration.observing import Observer
from weldnn.calibration.probing import Prober
from weldnn.devices.base import Device
from weldnn.devices.opening import open_device, quietly_chosen
from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.scales import Scales
from weldnn.graph.types import Array, Shape
from weldnn.net import signature
from weldnn.net.programs import Programs
from weldnn.net.turns import Turns

D = TypeVar("D", bound=Device)

_TRIALS = 4
"""How many pictures show what each tensor's rounding costs."""
_MOST_BATCH = 32
"""A larger batch of pictures runs in pieces, so that a whole data set may be one array."""


@dataclass(frozen=True)
class Named:
    """Inputs, with what an error calls them."""

    name: str
    inputs: Any


def calibrate(graph: Graph, batches: Any, device: str, options: Options) -> Scales:
    """`batches` are inputs as `Net.run` takes them, or one such."""
    where, floats = "cpu" if device == "interpret" else quietly_chosen(device), replace(options, scales=None)
    trials, stride = list[dict[str, Array]](), 1
    with _running(graph, where, floats, lambda inner: Observer(inner, options.keep_fp32)) as (observer, run):
        for index, (feeds, first) in enumerate(_feeds(graph, batches)):
            run(feeds)
            if index % stride == 0:  # However many come, these are spread over them all.
                trials.append({name: array.copy() for name, array in first.items()})
            if len(trials) == 2 * _TRIALS:
                trials, stride = trials[::2], 2 * stride
    if not trials:
        raise InputError("calibration is empty: give some typical inputs")
    choice = Choice(observer.surveys, observer.statistics, options.precision)
    with _running(graph, where, floats, lambda one: Prober(one, choice.channels, options.precision)) as (prober, run):
        for index in sorted({index * len(trials) // _TRIALS for index in range(_TRIALS) if choice.channels}):
            run(trials[index])
        return choice.scales(prober.error)


@contextmanager
def _running(
    graph: Graph, device: str, options: Options, wrap: Callable[[Device], D]
) -> Iterator[tuple[D, Callable[[dict[str, Array]], Any]]]:
    """Gives a device round the named one, and the function that runs the graph on it, in stages if it has those."""
    inner, turns = open_device(device, options), Turns()
    outer = wrap(inner)
    try:
        with closing(Programs(lambda: graph, outer, turns)) as programs, turns.running:
            yield outer, programs.run
    finally:
        if workspace := getattr(inner, "workspace", None):
            workspace.close()


def _feeds(graph: Graph, batches: Any) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
    """Each run's inputs, and those of its first picture."""
    if isinstance(batches, str | bytes) or not np.iterable(batches):
        raise InputError(f"calibration takes input arrays, not {type(batches).__name__}; weldnn.vision takes pictures")
    if any(spec.is_sequence for spec in graph.specs.values()):
        raise InputError("a model that takes a sequence cannot be calibrated")
    given: Iterable[Any] = [batches] if isinstance(batches, Mapping) or hasattr(batches, "shape") else batches

    @functools.cache
    def runs_together(*shapes: Shape) -> bool:
        wanted = dict(zip(graph.specs, shapes, strict=True))
        return signature.admit_shapes(graph, wanted)[1] == wanted

    for index, batch in enumerate(given):
        name, inputs = (batch.name, batch.inputs) if isinstance(batch, Named) else (f"calibration, item {index}", batch)
        try:
            feeds = signature.as_feeds(graph.specs, inputs)
            count, batched = _batch_of(graph, feeds)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if not all(array.size for array in feeds.values()):
            continue
        step = min(count, _MOST_BATCH)
        step = step if runs_together(*(x[:step].shape if n in batched else x.shape for n, x in feeds.items())) else 1
        for start in range(0, count, step):  # The last piece overlaps, as another shape would take another plan.
            piece = feeds | {n: feeds[n][min(start, count - step) :][:step] for n in batched}
            yield piece, piece | {n: piece[n][:1] for n in batched}


def _batch_of(graph: Graph, feeds: dict[str, Array]) -> tuple[int, list[str]]:
    """How many pictures there are, and the inputs that have an entry for each."""
    for name, array in feeds.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"input {name!r} holds values that are not finite")
    if apart := signature.pictures_apart(graph.specs, {name: array.shape for name, array in feeds.items()}):
        return apart
    is_free = all(spec.shape and not isinstance(spec.shape[0], int) for spec in graph.specs.values())
    if is_free and len({len(array) for array in feeds.values()}) == 1 and max(x.ndim for x in feeds.values()) > 3:
        return len(next(iter(feeds.values()))), list(feeds)
    return 1, []
