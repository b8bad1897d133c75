"""The same job over many files, GPUs and machines, with Ray Data."""

import functools
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from weldnn.errors import DeviceError, InputError, WeldnnError
from weldnn.jobs.files import File, find
from weldnn.jobs.records import Record, table, text
from weldnn.jobs.run import run
from weldnn.pictures.pipeline import Pipeline, whole_number

_MOST_PHOTOS = 256
"""In one task, which is what a worker's death makes another do again."""


def on_ray(
    make: Callable[[], Pipeline[Any]],
    inputs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    *,
    address: str | None = None,
    workers: int | None = None,
    gpus: float | None = None,
) -> Any:
    """A `ray.data.Dataset` with a row for each photo and video frame, and for each file that could not be read.

    Args:
        make: Each worker calls it once, for its own `Classifier`, `Detector` or `Segmenter`.
        inputs: Photos, videos and folders, at paths that every worker can read.
        address: A Ray cluster. Without one, the Ray that this process has joined, or else a new local one.
        workers: By default one for each GPU or, without GPUs, for each CPU but one.
        gpus: How much of a GPU each worker takes. By default 1, if the cluster has any.
    """
    if isinstance(make, Pipeline) or not callable(make):
        raise InputError("make must be a function that gives the pipeline, such as functools.partial(Detector, path)")
    files = find([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    return _dataset(make, files, address, workers, gpus)


def _dataset(
    make: Any, files: list[File], address: str | None, workers: int | None, gpus: float | None, quiet: bool = False
) -> Any:
    """`quiet` is for the command, which shows its own progress, warnings and errors."""
    if not files:
        raise InputError("there are no inputs")
    if quiet:  # Ray's core logs an error about each pool of workers that Ray Data makes.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    ray = _connect(address, logging_level="warning", log_to_driver=not quiet)
    if quiet:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
    resources = ray.cluster_resources()
    gpus = min(1, resources.get("GPU", 0)) if gpus is None else gpus
    room = int(min(resources.get("CPU", 0), resources.get("GPU", 0) / gpus if gpus else float("inf")))
    if not room:
        raise DeviceError(f"Ray has no room for a worker with a CPU and {gpus:g} GPUs")
    if workers is None and not quiet:  # Writing the rows needs a CPU too.
        workers = max(1, int(resources["CPU"]) - 1)
    workers = min(room if workers is None else whole_number(workers, "workers"), room, len(files))
    tasks = _tasks(files, min(_MOST_PHOTOS, -(-len(files) // (4 * workers))))
    source = ray.data.from_items([{"files": task} for task in tasks], override_num_blocks=len(tasks))
    source.context.execution_options.preserve_order = True
    return source.map_batches(
        _QuietWorker if quiet else _Worker,
        fn_constructor_args=(make,),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=gpus,
    )


def _tasks(files: list[File], size: int) -> list[list[list[bytes]]]:
    """Runs of photos, and each video alone. The paths are absolute, since a worker has its own working folder."""
    tasks: list[list[list[bytes]]] = []
    room = 0
    for file in files:
        if file.is_video or not room:
            tasks.append([])
            room = 1 if file.is_video else size
        tasks[-1].append([bytes(path.absolute()) for path in file if path])
        room -= 1
    return tasks


class _Worker:
    def __init__(self, make: Callable[[], Pipeline[Any]]) -> None:
        self._pipeline = functools.cache(make)  # Made at the first task, where an error can be handed back.

    def __call__(self, tasks: Any) -> Any:
        entries = [entry for task in tasks["files"].to_pylist() for entry in task]
        files = [File(*(Path(os.fsdecode(path)) for path in entry)) for entry in entries]
        return table(list(run(self._pipeline(), files)))


class _QuietWorker(_Worker):
    """Adds a column "warnings". If it cannot go on, it gives a "failure", of which Ray would print the traceback."""

    def __call__(self, tasks: Any) -> Any:
        import pyarrow as pa

        with warnings.catch_warnings(record=True) as caught:
            try:
                rows = super().__call__(tasks)
            except WeldnnError as error:
                return pa.table({"failure": [text(error)]})
        said = [text(warning.message) for warning in caught]
        return rows.append_column("warnings", pa.array([said, *[None] * (len(rows) - 1)], pa.list_(pa.string())))


def _connect(address: str | None, **settings: Any) -> Any:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise InputError("this needs Ray Data: pip install 'ray[data]>=2.61,<2.62'")
    import ray
    import ray.data

    if ray.is_initialized():
        return ray
    try:
        if address:
            ray.init(address, **settings)
        else:
            _start_local(ray, settings)
    except Exception as error:  # Ray's time-outs have no class of their own.
        what = f"join the Ray cluster at {address}" if address else "start a local Ray"
        raise DeviceError(f"cannot {what}: {error}") from error
    return ray


def _start_local(ray: Any, settings: dict[str, Any]) -> None:
    """A Ray that listens on loopback only and contacts nobody. `ray.init` has no arguments for either."""
    from unittest import mock

    from ray._private import node, ray_constants

    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # Ray Data reads it at each execution.
    with (
        # Without clusters, Ray takes the loopback address for its own.
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With the dashboard and statistics off, this server's only work is to query the clouds' metadata addresses.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        # Ray would ask a metadata address about any TPU that it found.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **settings)


def run_on_ray(make: Any, files: list[File], address: str | None, workers: int | None) -> Iterator[Record]:
    """The records as one process gives them: with the paths as they were typed, and no empty columns."""
    gpus = 0 if make.keywords["device"] in ("cpu", "interpret") else None
    typed = {text(file.path.absolute()): file for file in files}
    rows = _dataset(make, files, address, workers, gpus, quiet=True)
    import ray

    try:
        for block in rows.iter_batches(batch_size=None, batch_format="pyarrow"):
            for row in block.to_pylist():
                if "failure" in row:
                    raise WeldnnError(f"a worker failed: {row['failure']}")
                for message in row.pop("warnings") or ():
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                file = typed[row["input"]]
                row["error"] = row["error"] and row["error"].replace(row["input"], text(file.path), 1)
                row["input"], row["saved"] = text(file.path), row["saved"] and text(file.target)
                yield {key: value for key, value in row.items() if value is not None}
    except ray.exceptions.RayError as error:
        raise WeldnnError(f"a worker failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()
