"""Pictures as the inputs that an 8-bit precision is calibrated on."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from weldnn.devices.opening import find_gpu, quietly_chosen
from weldnn.errors import InputError
from weldnn.graph.builder import Builder
from weldnn.graph.ops.preprocessing import COLUMNS, Prepare, Preprocessing
from weldnn.graph.options import Options
from weldnn.graph.scales import Scales
from weldnn.graph.types import INT64, Array
from weldnn.net import load
from weldnn.net.loading import calibrated
from weldnn.pictures.model import Model
from weldnn.pictures.pixels import PHOTOS, Encoded
from weldnn.pictures.runner import TABLE, Runner

MOST_FILES = 1000
"""More of a folder's files would only take longer."""
_PIXELS = 32 * 224 * 224
"""Of a batch on a GPU."""


def files_in(folder: Path, suffixes: tuple[str, ...] = PHOTOS) -> list[Path]:
    """Evenly spread, if there are too many: a data set is often sorted by class."""
    paths: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        paths += (Path(parent, name) for name in sorted(names) if name[0] != "." and name.lower().endswith(suffixes))
    return [paths[i * len(paths) // MOST_FILES] for i in range(MOST_FILES)] if len(paths) > MOST_FILES else paths


def scales_of(model: Model, inputs: Iterable[Any] | None, options: Mapping[str, Any]) -> Scales | None:
    """For a pipeline with these of `load`'s options."""
    own = model.engine.options if model.engine else Options()
    kept = options.get("keep_fp32") or ()
    kept = [kept] if isinstance(kept, str) else list(kept)
    chosen = own.in_precision(options.get("precision")).keeping(model.graph, kept)
    return calibrated(chosen, model.graph, inputs, options["device"]).scales


def inputs_of(pictures: Any, model: Model, settings: Preprocessing, device: str) -> Iterator[Array]:
    """Batches of the model's input, from a folder or from what a pipeline takes. They all have one shape."""
    if isinstance(pictures, str | os.PathLike) and os.path.isdir(pictures):
        if not (pictures := files_in(folder := Path(pictures))):
            raise InputError(f"calibration: the folder {folder} holds no photos")
    elif isinstance(pictures, str | os.PathLike | Encoded | Image.Image) or getattr(pictures, "ndim", 0) in (2, 3):
        pictures = [pictures]
    elif not np.iterable(pictures):
        raise InputError(f"calibration takes pictures or a folder of them, not {type(pictures).__name__}")
    with closing(_Preparer(model, settings, device)) as preparer:
        batch, last = list[Array](), list[Array]()
        for x in preparer.inputs(pictures):
            batch.append(x)
            if len(batch) == preparer.batch:
                yield np.stack(last := batch)
                batch = []
        if batch:  # Another shape would take another plan, so some pictures count twice.
            yield np.stack(batch + last[len(batch) :])


class _Preparer:
    def __init__(self, model: Model, settings: Preprocessing, device: str) -> None:
        size: Any = model.size
        b, gpu, settings = Builder(), find_gpu(quietly_chosen(device)), replace(settings, size=size)
        op = Prepare(settings, model.channels, model.channels_last, model.input.dtype)
        graph = b.build({"input": b.apply(op, b.input(TABLE, (None, COLUMNS), INT64))})
        self.batch = max(1, min(32, _PIXELS // int(np.prod(model.size)))) if gpu else 1
        net = load(graph, device=gpu.device if gpu else "cpu")
        self._runner = Runner(net, gpu, self.batch, settings, None, False, self._rows)
        self.close = self._runner.close

    def inputs(self, pictures: Iterable[Any]) -> Iterator[Array]:
        """A picture that cannot be read is left out, with a warning."""
        runner, faults, count = self._runner, list[InputError](), 0
        for group in runner.grouped(runner.read(pictures, decoded=True)):
            for result in runner.start(runner.place(group, steady=True))():
                if isinstance(result, InputError):
                    faults.append(result)
                else:
                    count += 1
                    yield result
        if faults and not count:
            raise InputError(f"calibration: {faults[0]}")
        if faults:
            message = f"calibration leaves out {len(faults)} of {len(faults) + count} pictures; the first: {faults[0]}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _rows(self, outputs: dict[str, Array], table: Array) -> list[Array]:
        return list(outputs["input"][: len(table)])
