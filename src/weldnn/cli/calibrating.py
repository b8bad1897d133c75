"""`--calibrate`: a folder's photos or arrays as calibration's inputs, with progress.

What only that needs is imported late, so that the commands start without Pillow.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weldnn.cli import arrays, display, options, picture_options
from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.scales import Scales
from weldnn.net import signature
from weldnn.net.loading import calibrated, read_model

if TYPE_CHECKING:
    from weldnn.pictures.model import Model

Params = dict[str, Any]
"""A command's parameters by name."""


def settled(params: Params, device: str, shapes: options.GivenShapes | None) -> tuple[Graph, Options]:
    """The graph and the options that a command asks for, with their scales."""
    graph, own = read_model(params["model"], params["weights"], params["tensor"])
    chosen = own.in_precision(params["precision"]).keeping(graph, params["keep_fp32"] or [])
    graph = graph.select(params["tensor"]) if params["tensor"] else graph
    freed = signature.admit_shapes(graph, options.full_shapes(graph.specs, shapes))[0] if shapes else graph
    return graph, calibrated(chosen, freed, inputs_for(params, device, shapes), device)


def inputs_for(params: Params, device: str, shapes: options.GivenShapes | None) -> Iterator[Any] | None:
    """What `load` takes as `calibration`, for a command that has no pipeline."""
    given = {name: params[name] for name in picture_options.PREPROCESSING if params.get(name) is not None}
    paths = files(params["calibrate"])
    if paths and _are_photos(paths):
        return _photos(paths, params, given, device, shapes)
    if given:
        raise InputError(f"--{next(iter(given))} is for the photos of --calibrate")
    return _arrays(paths) if paths else None


def scales_for(source: Path | None, model: Model, task: str, settings: dict[str, Any]) -> Scales | None:
    """What a pipeline with these settings takes as `calibration`."""
    from weldnn.pictures.calibrating import inputs_of, scales_of
    from weldnn.pictures.tasks import TASKS

    if not (paths := files(source)):
        return scales_of(model, None, settings)
    with TASKS[task](model, **settings | _CHECKING) as pipeline:
        photos = inputs_of(_shown(paths), model, pipeline.preprocessing, settings["device"])
    return scales_of(model, photos if _are_photos(paths) else _arrays(paths), settings)


_CHECKING = {"device": "cpu", "tune": False, "precision": "fp32", "calibration": None}
"""With these, a pipeline only works out its preprocessing."""


def files(source: Path | None) -> list[Path]:
    """A folder's photos or, if it has none, its arrays."""
    if source is None:
        return []
    from weldnn.pictures.calibrating import files_in

    if not (source := Path(source)).exists():
        raise InputError(f"--calibrate {source}: there is no such folder or file")
    paths = files_in(source) or files_in(source, arrays.SUFFIXES) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"--calibrate {source}: the folder holds no photos and no .npy or .npz files")
    return paths


def _are_photos(paths: Sequence[Path]) -> bool:
    return paths[0].suffix.lower() not in arrays.SUFFIXES


def _shown(paths: Sequence[Path]) -> Iterator[Path]:
    from weldnn.cli.picture_results import progress

    display.note(f"calibrating on {display.count(len(paths), 'file')}")
    with progress(len(paths)) as show:
        for done, path in enumerate(paths):
            show(done, f"calibrating: file {done + 1:,} of {len(paths):,}")
            yield path


def _arrays(paths: Sequence[Path]) -> Iterator[Any]:
    from weldnn.net.calibrating import Named

    return (Named(str(path), arrays.read(path)) for path in _shown(paths))


def _photos(paths: Sequence[Path], params: Params, given: dict[str, Any], device: str, shapes: Any) -> Iterator[Any]:
    """Prepared as `weldnn run` prepares them; or plainly, if the model is for none of its tasks."""
    from weldnn.cli.preprocessing import note_preprocessing, preprocessing_of
    from weldnn.graph.ops.preprocessing import completed
    from weldnn.pictures.calibrating import inputs_of
    from weldnn.pictures.model import Model
    from weldnn.pictures.tasks import TASKS, task_of

    shape: Any = next(iter(shapes.values())) if isinstance(shapes, dict) else shapes or ()
    size = (shape[2:] if shape[1] in (1, 3) else shape[1:3]) if len(shape) == 4 else None
    stated = preprocessing_of(given)
    model = Model(params["model"], params["weights"], params["tensor"] or None, stated.size or size)
    settings = completed(stated, model.stated.preprocessing, model.implied("stretch"))
    with contextlib.suppress(ModelError), TASKS[task_of(model)](model, preprocessing=stated, **_CHECKING) as pipeline:
        settings = pipeline.preprocessing
    note_preprocessing(model, settings, given)
    yield from inputs_of(_shown(paths), model, settings, device)
