"""Running a float model on sample inputs, to find the scales of an 8-bit precision."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weldnn.calibration.choosing import choose
from weldnn.calibration.observing import Observer
from weldnn.devices.opening import open_device
from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.scales import Scales
from weldnn.graph.types import Array, Shape
from weldnn.net import signature
from weldnn.net.programs import Programs
from weldnn.net.turns import Turns

_MOST_BATCH = 32
"""A larger batch of pictures runs in pieces, so that a whole data set may be one array."""


@dataclass(frozen=True)
class Named:
    """Inputs, with what an error calls them."""

    name: str
    inputs: Any


def calibrate(graph: Graph, batches: Any, device: str, options: Options) -> Scales:
    """`batches` are inputs as `Net.run` takes them, or one such."""
    inner = open_device("cpu" if device == "interpret" else device, replace(options, scales=None))
    observer, turns, runs = Observer(inner, options.keep_fp32), Turns(), 0
    try:
        with closing(Programs(lambda: graph, observer, turns)) as programs, turns.running:
            for feeds in _feeds(graph, batches):
                programs.run(feeds)
                runs += 1
    finally:
        if workspace := getattr(inner, "workspace", None):
            workspace.close()
    if not runs:
        raise InputError("calibration is empty: give some typical inputs")
    return choose(observer.surveys, observer.statistics, options.precision)


def _feeds(graph: Graph, batches: Any) -> Iterator[dict[str, Array]]:
    if isinstance(batches, str | bytes) or not np.iterable(batches):
        raise InputError(f"calibration takes input arrays, not {type(batches).__name__}; weldnn.vision takes pictures")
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
            yield feeds | {n: feeds[n][min(start, count - step) :][:step] for n in batched}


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
