"""A job's records until they are complete, in a form that a later run can go on from.

The folder RESULTS.partial holds `job.json`, which says what the job is and carries its lock, and `records.jsonl`. That
only grows, is cut short or is replaced whole, so it can be read after a kill at any moment.
"""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import orjson

from weldnn.errors import InputError
from weldnn.files import remove_partials
from weldnn.jobs.files import File
from weldnn.jobs.records import Record, text
from weldnn.jobs.results import is_parquet, json_line, to_parquet

Span = tuple[int, int, int]
"""Where a file's records start and end, and their number."""

_BUFFER = 1 << 20


class Journal:
    """`settings` are what the records depend on, by the names that an error gives them."""

    def __init__(self, results: Path, settings: dict[str, Any], inputs: list[str], resume: bool) -> None:
        self._results, self._parquet = results, is_parquet(results)
        self._final = results.resolve() if results.is_symlink() else results
        self.folder = Path(f"{self._final}.partial")
        self._records, self._scratch = self.folder / "records.jsonl", self.folder / "scratch"
        self._file: IO[bytes] | None = None
        self._kept: list[Span] = []
        self._order: list[File] | None = None
        self.earlier = 0
        """How many pictures of the interrupted job are kept."""
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._job = (self.folder / "job.json").open("a+")
            try:
                self._lock()
                self.resumed = self.has_records
                self._begin(json.loads(json.dumps(settings)), inputs, resume)
            except BaseException:
                self._job.close()
                raise

    @property
    def has_records(self) -> bool:
        return self._records.exists() and self._records.stat().st_size > 0

    def remaining(self, files: list[File]) -> tuple[list[File], int]:
        """The files to run, and how many finished ones are gone.

        A file runs again if it was a fault or half done, has changed since the job began, or lacks its annotated copy.
        """
        if not self.resumed:
            return files, 0
        with self._writing():
            spans, left, now = self._spans(finished=True), list[File](), time.time()
        for file in files:
            span = spans.pop(text(file.path), None)
            if span and _is_current(file, self._started, now):
                self._kept.append(span)
                if left:
                    self._order = files
            else:
                left.append(file)
        self.earlier = sum(count for _, _, count in self._kept)
        remove_partials(target for file in left for target in file.written)
        return left, len(spans)

    def keep_all(self) -> None:
        """Live input cannot run again, so every whole record stays."""
        if self.resumed:
            with self._writing():
                spans = self._spans(finished=False).values()
            self.earlier = sum(count for _, _, count in spans)
            self._kept = [(0, max((end for _, end, _ in spans), default=0), self.earlier)]

    def add(self, record: Record) -> None:
        try:
            (self._file or self._open()).write(json_line(record))
        except OSError as error:
            raise self._unwritable(error) from None

    def flush(self) -> None:
        with self._writing():
            if self._file:
                self._file.flush()

    def finish(self) -> None:
        """The records take the place of earlier results."""
        with self._writing():
            (self._file or self._open()).close()
            if self._order:
                spans = self._spans(finished=False)
                self._rewrite(spans[text(file.path)] for file in self._order)
            if self._parquet:
                to_parquet(self._records, self._scratch)
            complete = self._scratch if self._parquet else self._records
            if self._final.exists():
                shutil.copymode(self._final, complete)
            _move(complete, self._final)
            self._records.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # The error that ended the job is the one to report.
            if self._file:
                self._file.close()
        with contextlib.suppress(OSError), self._job:
            self._scratch.unlink(missing_ok=True)
            if not self.has_records:
                self._records.unlink(missing_ok=True)
                os.unlink(self._job.name)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _lock(self) -> None:
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(self._job, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._job.fileno()), os.stat(self._job.name)):  # Or its job has just ended.
                return
        raise InputError(f"{self._results}: another job is writing these results")

    def _begin(self, settings: dict[str, Any], inputs: list[str], resume: bool) -> None:
        afresh = f"start again after rm -r {shlex.quote(str(self.folder))}"
        if not self.resumed:
            self._job.truncate(0)
            print(
                json.dumps({"started": time.time(), "settings": settings, "inputs": inputs}), file=self._job, flush=True
            )
            os.fsync(self._job.fileno())
            return
        if not resume:
            raise InputError(f"{self._results}: a job was interrupted; go on with --resume, or {afresh}")
        try:
            self._job.seek(0)
            job = json.load(self._job)
            self._started: float = job["started"]
            difference = next(_differences(job, settings, inputs), None)
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self._job.name} is damaged: {afresh}") from None
        if difference:
            raise InputError(f"cannot resume {self._results}: the interrupted job {difference}; match it, or {afresh}")

    def _spans(self, finished: bool) -> dict[str, Span]:
        """By input, up to the first line that is not whole. `finished` leaves out faults and a video at the end."""
        spans: dict[str, Span] = {}
        end, faults, record = 0, set(), dict[str, Any]()
        with self._records.open("rb") as file, contextlib.suppress(orjson.JSONDecodeError):
            for line in file:
                if not line.endswith(b"\n"):
                    break
                record = orjson.loads(line)
                start, _, count = spans.get(name := record["input"]) or (end, end, 0)
                spans[name] = start, (end := end + len(line)), count + 1
                if "error" in record:
                    faults.add(name)
        if "frame" in record:
            faults.add(record["input"])
        for name in faults if finished else ():
            del spans[name]
        return spans

    def _open(self) -> IO[bytes]:
        """What is not kept goes only now, so a run that gives no record loses none."""
        end = 0
        for start, stop, _ in self._kept:
            if start != end:
                self._rewrite(self._kept)
                end = self._records.stat().st_size
                break
            end = stop
        self._file, self._kept = self._records.open("ab", _BUFFER), []
        self._file.truncate(end)
        return self._file

    def _rewrite(self, spans: Iterable[Span]) -> None:
        with self._records.open("rb") as old, self._scratch.open("wb", _BUFFER) as new:
            for start, end, _ in spans:
                old.seek(start)
                new.writelines(old.read(min(_BUFFER, end - at)) for at in range(start, end, _BUFFER))
        _move(self._scratch, self._records)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        where = f"{error.filename}: " if error.filename else ""
        return InputError(f"{self._results}: cannot write the results: {where}{error.strerror or error}")


def _differences(job: dict[str, Any], settings: dict[str, Any], inputs: list[str]) -> Iterator[str]:
    for name in job["settings"] | settings:
        if (then := job["settings"].get(name)) != settings.get(name):
            yield f"had no {name}" if then is None else f"had {name} {then}"
    # A shell's pattern gives other names once files are added or removed.
    for name in sorted(set(job["inputs"]) - set(inputs)):
        if os.path.exists(name):
            yield f"had the input {name}"
    for name in sorted(set(inputs) - set(job["inputs"])):
        if not os.path.isfile(name) or os.lstat(name).st_ctime < job["started"]:
            yield f"did not have the input {name}"


def _is_current(file: File, started: float, now: float) -> bool:
    """A time in the future is a camera's wrong clock, and no change."""
    try:
        return not started < os.stat(file.path).st_mtime <= now and (not file.copy or os.path.exists(file.copy))
    except OSError:
        return False


def _move(source: Path, target: Path) -> None:
    """The data is on the disk before it has the name, or a power cut could leave neither the old nor the new."""
    with source.open("rb") as file:
        os.fsync(file.fileno())
    source.replace(target)
