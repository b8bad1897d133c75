"""`weldnn eval`'s runs, one for each precision, and their table."""

import json
from pathlib import Path
from typing import Any

from weldnn.cli import display
from weldnn.cli.calibrating import scales_for
from weldnn.cli.picture_results import progress
from weldnn.cli.pictures import chosen, note_assumptions
from weldnn.errors import InputError
from weldnn.evaluation.classes import RULES, match_classes
from weldnn.evaluation.labels import read_labels
from weldnn.evaluation.outcome import Outcome, keypoints_of, outcome_of, speed
from weldnn.evaluation.scores import Figures, accuracy, agreement, labelled
from weldnn.evaluation.truth import Truth
from weldnn.graph.options import EIGHT_BITS, Options
from weldnn.jobs.files import find
from weldnn.pictures.pipeline import Pipeline, fields_of
from weldnn.pictures.tasks import TASKS

_THRESHOLD = 0.001
"""Average precision takes in the whole curve, so it needs the unlikely boxes too."""
_SUSPECT = 0.05
"""No trained model is so bad on its own kind of data."""
_HEADINGS = {"top1": "Top-1", "top5": "Top-5", "map": "mAP", "map50": "mAP50"}


def compare(
    path: Path,
    weights: str | None,
    folder: Path,
    annotations: str | None,
    rule: str | None,
    precisions: list[str],
    as_json: bool,
    loading: dict[str, Any],
    given: dict[str, Any],
) -> bool:
    """Whether every picture was read. `given` has those of the options for pictures that were."""
    if rule not in (None, *RULES):
        raise InputError(f"--match {rule!r} is none of {', '.join(RULES)}")
    for precision in precisions:
        Options(precision)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder of photos")
    if not (paths := [file.path for file in find([folder]) if not file.is_video]):
        raise InputError(f"{folder}: the folder holds no photos")
    model, task, settings = chosen(path, weights, loading, given, len(paths))
    if task == "detect":
        settings.setdefault("threshold", _THRESHOLD)

    # This one shows the classes, so that a fault in the labels comes before anything is compiled.
    with TASKS[task](model, **settings | {"device": "cpu", "tune": False, "precision": "fp32"}) as pipeline:
        note_assumptions(model, pipeline, task, given)
        truth, classes = _labels(pipeline, task, folder, paths, annotations, rule)
    paths = list(truth.pictures) if truth else paths
    own = model.engine.options.precision if model.engine else "fp32"
    source = given.get("calibrate")
    precisions = precisions or ["fp32", *(["fp16", "int8"] if source else ["fp16" if own == "fp32" else own])]
    if source and not set(precisions) & set(EIGHT_BITS):
        raise InputError("--calibrate is for --precision int8 or fp8")
    # These come first, so that a fault in them does not cost the runs in floats.
    scales = {
        precision: scales_for(source, model, task, settings | {"precision": precision})
        for precision in dict.fromkeys(precisions)
        if precision in EIGHT_BITS
    }
    precisions = list(dict.fromkeys(["fp32"] * ("fp32" in precisions or not truth) + precisions))

    rows, faults, reference = list[dict[str, Any]](), dict[str, str](), None
    for precision in precisions:
        settings |= {"precision": precision, "calibration": scales.get(precision)}
        with TASKS[task](model, **settings) as pipeline:
            outcome = _run(pipeline, precision, paths, truth, faults)
            row = {"precision": precision, "device": pipeline.device, "batch": pipeline.batch}
            row |= {"pictures": len(outcome.sizes), "pictures_per_second": speed(pipeline, list(outcome.sizes))}
        if truth:
            row["accuracy"] = accuracy(outcome, truth, classes)
        if precision == "fp32":
            reference = outcome
        if reference and (len(precisions) > 1 or not truth):
            row["agreement"] = agreement(outcome, reference)
        rows.append(row)
        if as_json:
            print(json.dumps(row), flush=True)
    if not as_json:
        _show(rows)
    _warn(rows)
    return not faults


def _labels(
    pipeline: Pipeline[Any], task: str, folder: Path, paths: list[str], annotations: str | None, rule: str | None
) -> tuple[Truth | None, dict[int, int]]:
    """The labels, and the model's class for each of their categories."""
    truth = None
    if annotations != "none":
        truth = read_labels(task, folder, paths, Path(annotations) if annotations else None, keypoints_of(pipeline))
    if not truth:
        if rule:
            raise InputError(f"--match is for labelled pictures, and no labels were found for {folder}")
        hint = "; --annotations names them" if task == "detect" and not annotations else ""
        display.note(f"there are no labels, so the figures are agreement with fp32{hint}")
        return None, {}
    matching = match_classes(truth, pipeline.labels, rule)
    display.note(f"labels from {truth.source}; {matching.doubt or f'classes matched by {matching.rule}'}")
    for name in fields_of(pipeline):
        if not labelled(truth, name):
            display.note(f"the labels have nothing to compare a detection's {name} with")
    return truth, matching.classes


def _run(
    pipeline: Pipeline[Any], precision: str, paths: list[str], truth: Truth | None, faults: dict[str, str]
) -> Outcome:
    """A fault is reported once, whatever the number of precisions."""
    with progress(len(paths)) as show:

        def step(done: int) -> None:
            show(done, f"{precision}: picture {done:,} of {len(paths):,}")

        outcome = outcome_of(pipeline, paths, truth.sizes if truth else {}, step)
    for path, fault in outcome.faults.items():
        if path not in faults:
            display.complain(InputError(fault))
    faults |= outcome.faults
    if not outcome.sizes:
        raise InputError(f"none of the pictures gave a result in {precision}")
    return outcome


def _show(rows: list[dict[str, Any]]) -> None:
    first = rows[0]
    print(f"{display.count(first['pictures'], 'picture')} on {first['device']}, in batches of {first['batch']}")
    cells = [_cells(row, first) for row in rows]
    display.table({name: "<" if name == "Precision" else ">" for name in cells[0]}, (list(c.values()) for c in cells))


def _cells(row: dict[str, Any], first: dict[str, Any]) -> dict[str, str]:
    cells = {"Precision": row["precision"]}
    for name, share in _shown(row.get("accuracy", {})).items():
        base = first["accuracy"][name]
        change = "" if row is first or None in (share, base) else f" ({100 * (share - base):+.2f})"
        cells[_heading(name)] = _percent(share) + change
    figures = _shown(row.get("agreement", {}))
    for name in list(figures)[: 1 if "accuracy" in row else None]:
        cells[f"{_heading(name)} against fp32"] = _percent(figures[name])
    rate = row["pictures_per_second"]
    cells["Pictures/s"] = f"{rate:,.{0 if rate >= 100 else 1}f}"
    return cells | {"Speed": f"{rate / first['pictures_per_second']:.2f}x"}


def _shown(figures: Figures) -> Figures:
    """A table has room for one figure of masks, keypoints or corners."""
    return {name: share for name, share in figures.items() if not name.endswith("_map50")}


def _heading(name: str) -> str:
    *kind, figure = name.split("_")
    return " ".join([*map(str.capitalize, kind), _HEADINGS.get(figure, figure.capitalize())])


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.2f}"


def _warn(rows: list[dict[str, Any]]) -> None:
    floats = [row["precision"] for row in rows if row["precision"] in ("tf32", "fp16", "bf16")]
    if floats and rows[0]["device"] == "cpu":
        display.note(f"warning: the CPU computes in float32, so this says nothing about {' or '.join(floats)}")
    if "accuracy" in rows[0] and all((next(iter(row["accuracy"].values())) or 0) < _SUSPECT for row in rows):
        display.note("warning: almost nothing is right: check --match, --labels and the preprocessing")
    if "accuracy" not in rows[0] and None in rows[0]["agreement"].values():
        display.note("warning: fp32 finds nothing in these pictures, so there is nothing to agree with")
