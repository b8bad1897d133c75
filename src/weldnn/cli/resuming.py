"""`weldnn run --resume`: what makes two runs one job, and what the user is told of it."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli import calibrating, display, picture_options
from weldnn.graph.types import Array
from weldnn.jobs.files import File
from weldnn.jobs.journal import Journal
from weldnn.pictures.model import Model


def settings_of(
    path: Path,
    model: Model,
    weights: str | None,
    inputs: list[Path],
    output: Path | None,
    loading: dict[str, Any],
    given: dict[str, Any],
) -> dict[str, Any]:
    """What the records depend on. The batch, tuning, Ray and the choice among GPUs change only their rounding."""
    settings = {f"--{name}": given.get(name) for name in picture_options.OF_RECORDS}
    # An ONNX model may keep its weights in files of its own.
    constants = (
        value.constant.array
        for node in model.graph.nodes
        for value in node.inputs
        if value is not None and value.constant
    )
    return settings | {
        "a model": _content(path, () if weights else constants),
        "--weights": weights if weights in (None, "random") else _content(weights),
        "--labels": given.get("labels") and _content(given["labels"]),
        "--device": loading["device"].partition(":")[0],
        "--precision": loading["precision"],
        "--calibrate": given.get("calibrate") and _contents(calibrating.files(given["calibrate"])),
        "--tensor": " ".join(loading["outputs"] or ()) or None,
        "--keep-fp32": " ".join(loading["keep_fp32"]) or None,
        "--output": output and str(output),
        "the working folder": None if all(path.is_absolute() for path in inputs) else os.getcwd(),
    }


def _contents(paths: list[Path]) -> str:
    return _content("", (np.frombuffer(_content(path).encode(), np.uint8) for path in paths))


def _content(path: Any, arrays: Iterable[Array] = ()) -> str:
    """A file may move. A pipe can be read only once, and that is for its real reader."""
    digest = hashlib.sha256()
    if os.path.isfile(path):
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    for array in arrays:
        digest.update(np.ravel(array).view(np.uint8).data)
    return f"with the checksum {digest.hexdigest()[:12]}"


@contextlib.contextmanager
def journalled(results: Path, settings: dict[str, Any], inputs: list[Path], resume: bool) -> Iterator[Journal]:
    journal = Journal(results, settings, list(map(str, inputs)), resume)
    try:
        with journal:
            yield journal
    except BaseException as error:
        if journal.has_records:
            display.note(f"the records so far are in {journal.folder}: to go on, run the same command with --resume")
        elif isinstance(error, KeyboardInterrupt):
            display.note("interrupted before the first record: run the same command again")
        raise


def remaining(journal: Journal, files: list[File]) -> list[File]:
    left, gone = journal.remaining(files)
    if journal.resumed:
        dropped = f"; dropping the records of {display.count(gone, 'file')} now gone" if gone else ""
        display.note(f"resuming with {len(left):,} of {display.count(len(files), 'file')} to run{dropped}")
    else:
        display.note("there is no interrupted job to resume, so this one starts from the beginning")
    return left
