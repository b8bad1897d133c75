"""`weldnn run` on photos, folders and videos."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli import display, picture_options
from weldnn.cli.picture_results import check_results, reporting
from weldnn.errors import InputError, ModelError, WeldnnError
from weldnn.result_files import check_targets
from weldnn.vision import Classifier, Detector, Preprocessing, Segmenter, _job, _ray
from weldnn.vision._detector import layout_of
from weldnn.vision._labelling import classifies, segments
from weldnn.vision._model import Model
from weldnn.vision._pipeline import Pipeline
from weldnn.vision._preprocessing import stated
from weldnn.vision._records import Record, text

_KINDS: dict[str, Any] = {"detect": Detector, "classify": Classifier, "segment": Segmenter}
_BATCH = 8


def run_pictures(
    path: Path,
    weights: str | None,
    inputs: list[Path],
    output: Path | None,
    as_json: bool,
    loading: dict[str, Any],
    given: dict[str, Any],
) -> bool:
    """Whether every file was read. `given` has those of the options for pictures that were."""
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is not a folder")
    files, results = _job.find(inputs, output), Path(given["results"]) if "results" in given else None
    if results:
        check_results(results)
    _check_targets(files, results, [Path(one) for one in (path, weights, given.get("labels")) if one])
    preprocessing = _preprocessing(given)
    model = Model(path, weights, loading["outputs"], preprocessing.size)
    task = given.get("task") or ("detect" if "layout" in given else _task(model))
    if task not in _KINDS:
        raise InputError(f"--task {task!r} is none of {', '.join(_KINDS)}")
    for other, names in picture_options.OF_TASKS.items():
        if other != task and (unused := given.keys() & names):
            raise InputError(f"--{min(unused)} is for --task {other}, and the task is {task}")
    # Planning for a batch that never comes would only make the first answer later.
    most = _BATCH if any(file.is_video for file in files) else min(_BATCH, len(files))
    settings = {name: given[name] for name in (*picture_options.OF_TASKS[task], "labels") if name in given}
    settings |= loading | {"preprocessing": preprocessing, "batch": given.get("batch", most)}
    on_ray = not given.keys().isdisjoint(picture_options.RAY)
    # With Ray, this one only checks the arguments before any worker starts.
    with _KINDS[task](model, **settings | ({"device": "cpu", "tune": False} if on_ray else {})) as pipeline:
        if assumed := _assumptions(pipeline, task, given):
            display.note(f"assuming {assumed}")
        with reporting(len(files), as_json, results) as report:
            if on_ray:
                settings["labels"] = pipeline.labels
                stored = weights if weights in (None, "random") else Path(weights or "").absolute()
                records = _from_ray(functools.partial(_KINDS[task], path.absolute(), stored, **settings), files, given)
            else:
                records = _job.run(pipeline, files)
            with contextlib.closing(records):  # type: ignore[type-var]
                return all([report(record) for record in records])  # noqa: C419


def _check_targets(files: list[_job.File], results: Path | None, protected: list[Path]) -> None:
    writes = [(target, file.path) for file in files for target in (file.target, file.mask) if target]
    if results or writes:
        inputs = [*protected, *(file.path for file in files)]
        check_targets({"--results": [(results, results)] if results else [], "--output": writes}, inputs)


def _preprocessing(given: dict[str, Any]) -> Preprocessing:
    fields = {name: given[name] for name in picture_options.PREPROCESSING if name in given}
    for name, kind, example in ("size", int, "384x640"), ("mean", float, "104,117,123"), ("std", float, "58,57,57"):
        if name in fields:
            try:
                numbers = tuple(map(kind, re.split(r"\s*[xX×,]\s*|\s+", fields[name].strip("()[], "))))
            except ValueError:
                raise InputError(f"--{name} {fields[name]!r} is neither a number nor like {example}") from None
            fields[name] = numbers[0] if len(numbers) == 1 else numbers
    try:
        return Preprocessing(**fields)
    except InputError as error:
        raise InputError(f"--{error}") from None


def _task(model: Model) -> str:
    if layout_of(model):
        return "detect"
    output, *others = model.outputs.values()
    if not others and classifies(output):
        return "classify"
    # A coarser map is more likely a detector's raw head.
    if not others and segments(output) and math.prod(sorted(output.shape)[-2:]) * 64 >= math.prod(model.size):
        return "segment"
    raise ModelError(
        f"cannot tell what the outputs {model.describe_outputs()} mean: "
        "give --task, --layout or --tensor, or run the model on .npy files"
    )


def _assumptions(pipeline: Pipeline[Any], task: str, given: dict[str, Any]) -> str:
    """The options that would state what neither the caller nor the model's format did."""
    if pipeline._model.darknet:
        return ""
    used = {"layout": pipeline.layout} if isinstance(pipeline, Detector) else {"task": task}
    used |= {name: stated(pipeline.preprocessing)[name] for name in ("fit", "mean", "std")}
    words = [f"--{name} {','.join(map(str, np.ravel(value)))}" for name, value in used.items() if name not in given]
    if "bgr" not in given and pipeline._model.channels == 3:
        words.append("--bgr" if pipeline.preprocessing.bgr else "--rgb")
    return " ".join(words)


def _from_ray(make: Any, files: list[_job.File], given: dict[str, Any]) -> Iterator[Record]:
    """The records as one process gives them: with the paths as they were typed, and no empty columns."""
    gpus = 0 if make.keywords["device"] in ("cpu", "interpret") else None
    typed = {text(file.path.absolute()): file for file in files}
    dataset = _ray.dataset(make, files, given.get("ray_address"), given.get("workers"), gpus, quiet=True)
    import ray

    try:
        for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
            for row in table.to_pylist():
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
