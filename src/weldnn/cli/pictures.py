"""`weldnn run` on photos, folders, videos and live input."""

import contextlib
import functools
import gc
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from weldnn.cli import calibrating, display, picture_options
from weldnn.cli.picture_results import Report
from weldnn.cli.preprocessing import note_preprocessing, preprocessing_of
from weldnn.cli.resuming import journalled, remaining, settings_of
from weldnn.errors import InputError
from weldnn.files import remove_partials
from weldnn.jobs.files import find, of_feeds, protect, without_copies
from weldnn.jobs.live import Feed, is_live
from weldnn.jobs.ray import run_on_ray
from weldnn.jobs.results import check_results
from weldnn.jobs.run import run, run_live
from weldnn.pictures.heads import fitting
from weldnn.pictures.model import Model
from weldnn.pictures.pipeline import Pipeline, runner_of
from weldnn.pictures.tasks import TASKS, task_of
from weldnn.vision import Detector

_SMALL_BATCH, _MANY_PHOTOS = 8, 256
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""More than the records that are under way hold. Looking for cycles among those would take a third of Python's time."""


def run_pictures(
    path: Path,
    weights: str | None,
    names: list[str],
    output: Path | None,
    as_json: bool,
    loading: dict[str, Any],
    given: dict[str, Any],
) -> bool:
    """Whether every file was read. `given` has those of the options for pictures that were."""
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is not a folder")
    results, resume = Path(given["results"]) if "results" in given else None, "resume" in given
    if results:
        check_results(results)
    elif resume:
        raise InputError("--resume needs the --results of the job that it goes on with")
    if any(map(is_live, names)):
        return _run_live(path, weights, names, output, as_json, loading, given)
    inputs = list(map(Path, names))
    files = find(inputs, output)
    photos = None if any(file.is_video for file in files) else len(files)
    model, task, settings = chosen(path, weights, loading, given, photos)
    on_ray = not given.keys().isdisjoint(picture_options.RAY)
    with contextlib.ExitStack() as stack:
        journal = None
        if results:
            job = settings_of(path, model, weights, inputs, output, loading, given)
            journal = stack.enter_context(journalled(results, job, inputs, resume))
            if journal.resumed:
                files = without_copies(files)
                settings |= _batching(given, photos and len(files))
        protect(files, results, [Path(one) for one in (path, weights, given.get("labels")) if one])
        if journal and resume:
            files = remaining(journal, files)
        # With Ray, it is done once for every worker, on a machine that may have no GPU.
        where = {"device": "auto"} if on_ray and settings["device"].startswith("cuda") else {}
        settings["calibration"] = calibrating.scales_for(given.get("calibrate"), model, task, settings | where)
        # With Ray, this one only checks the arguments before any worker starts.
        here = settings | ({"device": "cpu", "tune": False} if on_ray else {})
        pipeline = stack.enter_context(TASKS[task](model, **here))
        note_assumptions(model, pipeline, task, given)
        if not on_ray and not output and not all(file.is_video for file in files):
            runner_of(pipeline).start_decoder()
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        report = Report(len(files), as_json, journal)
        if on_ray and files:
            stored = weights if weights in (None, "random") else Path(weights or "").absolute()
            labels = {"labels": pipeline.labels} if "labels" in settings else {}
            make = functools.partial(TASKS[task], path.absolute(), stored, **settings | labels)
            records = run_on_ray(make, files, given.get("ray_address"), given.get("workers"), report.began)
        else:
            records = run(pipeline, files)
        with contextlib.closing(records):  # type: ignore[type-var]
            try:
                return report.take(records)
            except KeyboardInterrupt:
                if not journal:
                    display.note("interrupted; a job that has --results can go on with --resume")
                raise


def _run_live(
    path: Path,
    weights: str | None,
    names: list[str],
    output: Path | None,
    as_json: bool,
    loading: dict[str, Any],
    given: dict[str, Any],
) -> bool:
    feeds = [Feed(name) for name in dict.fromkeys(names) if is_live(name)]
    if other := next((name for name in names if not is_live(name)), None):
        raise InputError(f"{other} is a file and {feeds[0].name} is live: run them apart")
    if not given.keys().isdisjoint(picture_options.RAY):
        raise InputError(f"Ray shares out files, and {feeds[0].name} is live")
    files = of_feeds([feed.name for feed in feeds], output)
    if twice := next((file.path for file in files if files.count(file) > 1), None):
        raise InputError(f"two inputs are both {twice}, so their records could not be told apart")
    results = Path(given["results"]) if "results" in given else None
    protect(files, results, [Path(one) for one in (path, weights, given.get("labels")) if one])
    model, task, settings = chosen(path, weights, loading, given, len(feeds))
    with contextlib.ExitStack() as stack:
        journal = None
        if results:
            job = settings_of(path, model, weights, [], output, loading, given)
            job["the live input"] = " ".join(sorted(feed.name for feed in feeds))
            journal = stack.enter_context(journalled(results, job, [], "resume" in given))
            journal.keep_all()
            if journal.resumed:
                remove_partials(file.copy for file in files if file.copy)
        settings["calibration"] = calibrating.scales_for(given.get("calibrate"), model, task, settings)
        pipeline = stack.enter_context(TASKS[task](model, **settings))
        note_assumptions(model, pipeline, task, given)
        records = run_live(pipeline, dict(zip(feeds, files, strict=True)), stack.enter_context(_until_stopped()))
        return Report(None, as_json, journal).take(stack.enter_context(contextlib.closing(records)))


@contextlib.contextmanager
def _until_stopped() -> Iterator[Callable[[], bool]]:
    """Live input has no other end, so a signal ends it between two frames, as a success. A second one is as ever."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    stopping = threading.Event()

    def stop(*_: object) -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)
        stopping.set()

    for number in usual:
        signal.signal(number, stop)
    try:
        yield stopping.is_set
    finally:
        stop()


def chosen(
    path: Path, weights: str | None, loading: dict[str, Any], given: dict[str, Any], photos: int | None
) -> tuple[Model, str, dict[str, Any]]:
    """The model, its task, and the arguments of that task's pipeline. `photos` is None if there is video."""
    preprocessing = preprocessing_of(given)
    model = Model(path, weights, loading["outputs"], preprocessing.size)
    settings, of_tasks = (
        {name: given[name] for name in picture_options.OF_ANY_TASK if name in given},
        picture_options.OF_TASKS,
    )
    allowed = [task for task, names in of_tasks.items() if settings.keys() <= set(names)]
    task = given.get("task") or ("detect" if "layout" in given else task_of(model, allowed))
    if task not in TASKS:
        raise InputError(f"--task {task!r} is none of {', '.join(TASKS)}")
    if task == "segment" and len(model.outputs) > 1 and any(head.maps for head in fitting(model).values()):
        task = "detect"  # What Ultralytics calls so has a mask for each object.
    if unused := min(settings.keys() - of_tasks[task], default=None):
        others = " or ".join(other for other, names in of_tasks.items() if unused in names)
        raise InputError(f"--{unused} is for --task {others}, and the task is {task}")
    if "classes" in settings:
        settings["classes"] = [name.strip() for name in settings["classes"].strip("()[]").split(",") if name.strip()]
    return model, task, settings | loading | {"preprocessing": preprocessing} | _batching(given, photos)


def _batching(given: dict[str, Any], photos: int | None) -> dict[str, Any]:
    """For a few photos, a large batch and the GPU's decoder would only make the first answer later."""
    few = min(_SMALL_BATCH, photos) if photos and photos < _MANY_PHOTOS else None
    return {"decoder": given.get("decoder", "cpu" if few else "auto"), "batch": given.get("batch", few)}


def note_assumptions(model: Model, pipeline: Pipeline[Any], task: str, given: dict[str, Any]) -> None:
    used = {"layout": pipeline.layout} if isinstance(pipeline, Detector) else {"task": task}
    known = model.stated.ultralytics or model.stated.task == task
    words = [f"--{name} {value}" for name, value in used.items() if not known and name not in given]
    note_preprocessing(model, pipeline.preprocessing, given, words, task == "enhance")
