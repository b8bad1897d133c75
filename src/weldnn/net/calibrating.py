"""Running a float model on sample inputs, to find the scales of an 8-bit precision."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.calibration.choosing import choose
from weldnn.calibration.observing import Observer
from weldnn.devices.opening import open_device
from weldnn.errors import InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.scales import Scales
from weldnn.graph.types import Array
from weldnn.net import signature
from weldnn.net.programs import Programs
from weldnn.net.turns import Turns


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
    for index, batch in enumerate(given):
        try:
            feeds = signature.as_feeds(graph.specs, batch)
            apart = signature.pictures_apart(graph.specs, {name: array.shape for name, array in feeds.items()})
            for name, array in feeds.items():
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise InputError(f"input {name!r} holds values that are not finite")
        except InputError as error:
            raise InputError(f"calibration, item {index}: {error}") from None
        if apart:
            yield from (feeds | {name: feeds[name][i : i + 1] for name in apart[1]} for i in range(apart[0]))
        elif any(array.size for array in feeds.values()):
            yield feeds
