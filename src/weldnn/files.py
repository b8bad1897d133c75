"""Writing files: each appears whole or not at all, and none takes an input's place."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from weldnn.errors import InputError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden name with the same suffix to write to. A link in the file's place is replaced and not followed."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        if partial.exists():
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def writing_results(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        raise InputError(f"{path}: cannot write the results: {error.strerror or error}") from None


def check_targets(writes: Mapping[str, Iterable[tuple[Path, Path]]], inputs: Iterable[Path]) -> None:
    """Of each option's (target, source) pairs, no target may be an input, or that of another source."""
    read_from = {_identity(path): path for path in inputs}
    for option, pairs in writes.items():
        written_for: dict[Path, Path] = {}
        for target, source in pairs:
            if victim := read_from.get(_identity(target)):
                raise InputError(f"{option} would overwrite the input {victim}: choose another place")
            if written_for.setdefault(target, source) != source:
                raise InputError(f"the results of both {written_for[target]} and {source} would go to {target}")


def _identity(path: Path) -> object:
    """The same for every name of one file, be it a link or a way through folders that do not exist yet."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
    except OSError:
        return real
    return status.st_dev, status.st_ino
