"""Writing files: each appears whole or not at all, and none takes an input's place."""

import contextlib
import functools
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from weldnn.errors import InputError

Name = str | Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden name with the same suffix to write to. A link in the file's place is replaced and not followed."""
    partial = path.with_name(f"{_mark(path.name)}{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield partial
        if partial.exists():
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_partials(targets: Iterable[str]) -> None:
    """What `replacing` left of these files when its process was killed."""

    @functools.cache
    def left_in(folder: str) -> list[Path]:
        return list(Path(folder).glob(".*-*.partial*"))

    for folder, name in map(os.path.split, targets):
        for partial in left_in(folder):
            if partial.name.startswith(_mark(name)):
                partial.unlink(missing_ok=True)


def _mark(name: str) -> str:
    """The name itself might leave no room for more."""
    return f".{zlib.crc32(os.fsencode(name)):08x}-"


@contextlib.contextmanager
def writing_results(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        raise InputError(f"{path}: cannot write the results: {error.strerror or error}") from None


def check_targets(writes: Mapping[str, Iterable[tuple[Name, Name]]], inputs: Iterable[Name]) -> None:
    """Of each option's (target, source) pairs, no target may be an input, or that of another source."""

    @functools.cache
    def real(folder: str) -> str | None:
        """The way to it may lead through folders that do not exist yet."""
        return path if os.path.isdir(path := os.path.realpath(folder)) else None

    replaced: dict[int | None, str] = {}
    for option, pairs in writes.items():
        written_for: dict[Name, Name] = {}
        for target, source in pairs:
            if written_for.setdefault(target, source) != source:
                raise InputError(f"the results of both {written_for[target]} and {source} would go to {target}")
            folder, slash, name = str(target).rpartition("/")
            place = real(folder + slash)
            if place and os.access(there := f"{place}/{name}", os.F_OK) and (identity := _identity(there)):
                replaced[identity] = option
    for path in inputs if replaced else ():
        if culprit := replaced.get(_identity(path)):
            raise InputError(f"{culprit} would overwrite the input {path}: choose another place")


def _identity(path: Name) -> int | None:
    """The same for every name of one file, links too."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev << 64 | status.st_ino
