"""The same job over many files, GPUs and machines, with Ray Data."""

import contextlib
import importlib.util
import logging
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from weldnn.errors import DeviceError, InputError, WeldnnError
from weldnn.jobs.files import File, find, protect
from weldnn.jobs.records import Record, table, text
from weldnn.jobs.results import json_line
from weldnn.jobs.run import run
from weldnn.pictures.pipeline import Pipeline, fields_of, whole_number

_MOST_PHOTOS = 256
"""In one task, which is what a worker's death makes another do again."""

_MOST_DEATHS = 2
"""Of workers that were running one file alone, or loading the model for one task."""


def on_ray(
    make: Callable[[], Pipeline[Any]],
    inputs: Iterable[str | os.PathLike[str]] | str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    address: str | None = None,
    workers: int | None = None,
    gpus: float | None = None,
) -> Any:
    """A `ray.data.Dataset` with a row for each photo and video frame, and for each file that could not be read.

    Args:
        make: Each worker calls it once, for its own `Detector` or other pipeline.
        inputs: Photos, videos and folders, at paths that every worker can read.
        output: A folder for annotated copies, and for the maps and pictures that no row holds.
        address: A Ray cluster. Without one, the Ray that this process has joined, or else a new local one.
        workers: By default one for each GPU or, without GPUs, for each CPU but one.
        gpus: How much of a GPU each worker takes. By default 1, if the cluster has any.
    """
    if isinstance(make, Pipeline) or not callable(make):
        raise InputError("make must be a function that gives the pipeline, such as functools.partial(Detector, path)")
    files = find([inputs] if isinstance(inputs, str | os.PathLike) else inputs, Path(output) if output else None)
    protect(files, None, [])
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
    deaths = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Deaths)
    return source.map_batches(
        _QuietWorker if quiet else _Worker,
        fn_constructor_args=(make, os.getcwd(), deaths.remote()),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=gpus,
    )


def _tasks(files: list[File], size: int) -> list[list[list[bytes]]]:
    """Runs of photos, and each video alone."""
    tasks: list[list[list[bytes]]] = []
    room = 0
    for file in files:
        if file.is_video or not room:
            tasks.append([])
            room = 1 if file.is_video else size
        tasks[-1].append([os.fsencode(path) for path in file if path])
        room -= 1
    return tasks


class _Deaths:
    """An actor that outlives the workers. Work that was begun and never ended has killed one."""

    def __init__(self) -> None:
        self._begun = Counter[tuple[str, str]]()

    def begin(self, work: tuple[str, str]) -> int:
        self._begun[work] += 1
        return self._begun[work] - 1

    def end(self, work: tuple[str, str]) -> None:
        self._begun -= Counter([work])


class _Worker:
    """Ray gives a dead worker's task to a new one, which then runs the files one by one to find the cause."""

    def __init__(self, make: Callable[[], Pipeline[Any]], folder: str, deaths: Any) -> None:
        """`folder` is the caller's working folder. A worker has its own."""
        self._make, self._folder, self._deaths = make, folder, deaths
        self._pipeline: Any = None  # Made at the first task, where an error can be handed back.

    def __call__(self, tasks: Any) -> Any:
        files = self._absolute(_files(tasks))
        self._load(files)
        return table(self._records(files), fields_of(self._pipeline))

    def _absolute(self, files: list[File]) -> list[File]:
        return [File(*(os.path.join(self._folder, path) for path in file if path)) for file in files]

    def _load(self, files: list[File]) -> None:
        if self._pipeline is None:
            with self._trying("load", files[0]) as deaths:
                if deaths >= _MOST_DEATHS:
                    raise DeviceError(f"{deaths} workers died while loading the model; is memory short?")
                self._pipeline = self._make()

    def _records(self, files: list[File]) -> list[Record]:
        with self._trying("task", files[0]) as deaths:
            if not deaths:
                return list(run(self._pipeline, files))
            return [record for file in files for record in self._alone(file)]

    def _alone(self, file: File) -> list[Record]:
        with self._trying("file", file) as deaths:
            if deaths < _MOST_DEATHS:
                return list(run(self._pipeline, [file]))
        name = text(file.path)
        return [{"input": name, "error": f"{name}: each worker that ran it died, by a crash or for lack of memory"}]

    @contextlib.contextmanager
    def _trying(self, what: str, first: File) -> Iterator[int]:
        """Gives how many workers have died of this before."""
        import ray

        deaths = ray.get(self._deaths.begin.remote((what, first.path)))
        try:
            yield deaths
        finally:
            if not isinstance(sys.exception(), SystemExit):  # That is a death too.
                ray.get(self._deaths.end.remote((what, first.path)))


class _QuietWorker(_Worker):
    """Gives one row of JSON. If it cannot go on, that has a "failure", of which Ray would print the traceback."""

    def __call__(self, tasks: Any) -> Any:
        import pyarrow as pa

        typed = _files(tasks)
        files = self._absolute(typed)
        with warnings.catch_warnings(record=True) as caught:
            try:
                self._load(files)
                start = time.monotonic()
                records = self._records(files)
            except WeldnnError as error:
                return pa.table({"answer": [json_line({"failure": text(error)})]})
        by_input = {text(file.path): given for file, given in zip(files, typed, strict=True)}
        for record in records:
            given = by_input[absolute := record["input"]]
            record["input"] = text(given.path)
            if "error" in record:
                record["error"] = record["error"].replace(absolute, record["input"], 1)
            if "saved" in record:
                record["saved"] = text(given.copy)
        said = [text(warning.message) for warning in caught]
        answer = {"records": records, "warnings": said, "seconds": time.monotonic() - start}
        return pa.table({"answer": [json_line(answer)]})


def _files(tasks: Any) -> list[File]:
    return [File(*map(os.fsdecode, entry)) for task in tasks["files"].to_pylist() for entry in task]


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


def run_on_ray(
    make: Any, files: list[File], address: str | None, workers: int | None, began: Callable[[float], None]
) -> Iterator[Record]:
    """The records as one process gives them. `began` is told when the first task's start-up was over."""
    gpus = 0 if make.keywords["device"] in ("cpu", "interpret") else None
    rows = _dataset(make, files, address, workers, gpus, quiet=True)
    import ray

    try:
        blocks = rows.iter_batches(batch_size=None, batch_format="pyarrow")
        for index, answer in enumerate(orjson.loads(row) for block in blocks for row in block["answer"].to_pylist()):
            if "failure" in answer:
                raise WeldnnError(f"a worker failed: {answer['failure']}")
            if not index:
                began(time.monotonic() - answer["seconds"])
            for message in answer["warnings"]:
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            yield from answer["records"]
    except ray.exceptions.RayError as error:
        raise WeldnnError(f"a worker failed: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()
