"""A pipeline's run over files: the same in one process and in each of Ray's workers.

One thread reads files, one has them decoded and uploaded, and the caller's queues the network and makes the records.
"""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from weldnn.errors import InputError
from weldnn.files import writing_results
from weldnn.graph.ops.preprocessing import SHOWN, SPANS
from weldnn.jobs import video
from weldnn.jobs.drawing import annotate, save
from weldnn.jobs.files import File
from weldnn.jobs.live import Feed, newest
from weldnn.jobs.reading import read_ahead
from weldnn.jobs.records import Record, describe, text
from weldnn.jobs.threads import ahead, in_threads, merged
from weldnn.net.network import overlapped
from weldnn.pictures.pipeline import Pipeline, runner_of
from weldnn.pictures.sources import CORES
from weldnn.pictures.views import Placed

_VIDEOS_AT_ONCE = 8
_VIDEOS_IN_A_RUN = 256
"""The records of each but the first may have to wait in a file of their own."""


@dataclass(slots=True)
class _Frame:
    file: File
    item: Any
    """What the pipeline takes, or an error. None marks the end of a video."""
    number: int | None = None
    time: float = 0
    result: Any = None
    record: Any = None


def run(pipeline: Pipeline[Any], files: Iterable[File]) -> Iterator[Record]:
    """A record for each photo and frame and for each fault, in order."""
    for (videos, drawn), group in itertools.groupby(files, lambda file: (file.is_video, bool(file.copy))):
        if not videos:
            yield from _run_photos(pipeline, list(group), drawn)
        elif drawn:
            for file in group:
                yield from _draw_video(pipeline, file)
        else:
            while some := list(itertools.islice(group, _VIDEOS_IN_A_RUN)):
                yield from _run_videos(pipeline, some)


def _inferred(pipeline: Pipeline[Any], frames: Generator[_Frame, None, None]) -> Generator[_Frame, None, None]:
    """The frames with their results and records."""

    def groups() -> Iterator[list[_Frame]]:
        with contextlib.closing(frames):
            yield from runner_of(pipeline).grouped(frames, lambda frame: frame.item)

    def placed() -> Iterator[tuple[list[_Frame], Placed | None]]:
        with contextlib.closing(ahead(groups(), 1)) as read:
            for group in read:
                items = [frame.item for frame in group if frame.item is not None]
                yield group, runner_of(pipeline).place(items, steady=True) if items else None

    with contextlib.closing(ahead(placed(), 1)) as ready:
        for group in overlapped((_started(pipeline, *one) for one in ready), 1):
            yield from group


def _started(pipeline: Pipeline[Any], group: list[_Frame], placed: Placed | None) -> Callable[[], list[_Frame]]:
    if not placed:
        return lambda: group
    frames, sizes = [frame for frame in group if frame.item is not None], placed.table[:, SHOWN:SPANS].tolist()
    try:
        results = runner_of(pipeline).start(placed)
    except InputError:
        results = None

    def finish() -> list[_Frame]:
        found = None
        with contextlib.suppress(InputError):
            found = results() if results else None
        found = found or [_alone(pipeline, frame) for frame in frames]  # Only the picture at fault is to be reported.
        described = iter(describe([one for one in found if not isinstance(one, InputError)], pipeline.labels))
        for frame, result, (height, width) in zip(frames, found, sizes, strict=False):
            if isinstance(result, InputError):
                frame.record = _fault(frame, result)
                continue
            frame.result, record = result, _named(frame)
            record["width"], record["height"], record["device"] = width, height, pipeline.device
            frame.record = record | next(described)
            if frame.file.copy:
                frame.record["saved"] = text(frame.file.copy)
        return group

    return finish


def _alone(pipeline: Pipeline[Any], frame: _Frame) -> Any:
    runner = runner_of(pipeline)
    try:
        return runner.start(runner.place([frame.item], steady=True))()[0]
    except InputError as error:
        return InputError(f"{frame.file.path}: {error}")


def _named(frame: _Frame) -> Record:
    name = path if (path := frame.file.path).isascii() else text(path)
    return {"input": name} if frame.number is None else {"input": name, "frame": frame.number}


def _fault(frame: _Frame, error: InputError) -> Record:
    return _named(frame) | {"error": text(error)}


def photo_results(pipeline: Pipeline[Any], files: list[File]) -> Generator[tuple[Record, Any], None, None]:
    """Each photo's record, with the result that it describes."""
    with contextlib.closing(_photos(pipeline, files, drawn=False)) as done:
        yield from ((frame.record, frame.result) for frame in done)


def _photos(pipeline: Pipeline[Any], files: list[File], drawn: bool) -> Generator[_Frame, None, None]:
    def frames() -> Generator[_Frame, None, None]:
        runner, paths = runner_of(pipeline), [file.path for file in files]
        with (
            contextlib.closing(read_ahead(paths)) as read,
            contextlib.closing(runner.read(read if runner.gpu and not drawn else paths, decoded=drawn)) as items,
        ):
            yield from map(_Frame, files, items)

    return _inferred(pipeline, frames())


def _run_photos(pipeline: Pipeline[Any], files: list[File], drawn: bool) -> Iterator[Record]:
    with contextlib.closing(_photos(pipeline, files, drawn)) as done:
        yield from in_threads(_draw_photo, done, CORES, CORES) if drawn else (frame.record for frame in done)


def _draw_photo(frame: _Frame) -> Record:
    if frame.result is not None and frame.file.copy:
        try:
            save(frame.item, frame.result, frame.file)
        except InputError as error:
            return _fault(frame, error)
    return frame.record


def _frames_of(file: File, reader: video.Reader) -> Generator[_Frame, None, None]:
    try:
        for number, (picture, time) in enumerate(reader):
            yield _Frame(file, picture, number, time)
    except InputError as error:
        yield _Frame(file, error.with_traceback(None))
    yield _Frame(file, None)


def _run_videos(pipeline: Pipeline[Any], files: list[File]) -> Iterator[Record]:
    """Several are decoded at once, and share batches."""
    runner = runner_of(pipeline)
    sources = (_frames_of(file, video.Reader(file.path, runner.gpu if runner.decodes else None)) for file in files)
    threads = min(len(files), _VIDEOS_AT_ONCE if runner.gpu else 1)
    order, ended, waiting = iter(files), set[int](), dict[int, IO[bytes]]()
    current = next(order, None)
    with contextlib.ExitStack() as stack:
        frames = _inferred(pipeline, merged(sources, threads, 2 * threads))
        for frame in stack.enter_context(contextlib.closing(frames)):
            if frame.item is None:
                ended.add(id(frame.file))
            elif frame.file is current:
                yield frame.record
            else:
                if id(frame.file) not in waiting:
                    waiting[id(frame.file)] = stack.enter_context(tempfile.SpooledTemporaryFile(1 << 20))
                pickle.dump(frame.record, waiting[id(frame.file)])
            while id(current) in ended:
                if spool := waiting.pop(id(current := next(order, None)), None):
                    yield from _spooled(spool)


def _spooled(spool: IO[bytes]) -> Iterator[Record]:
    with spool, contextlib.suppress(EOFError):
        spool.seek(0)
        while True:
            yield pickle.load(spool)


def _draw_video(pipeline: Pipeline[Any], file: File) -> Iterator[Record]:
    reader = video.Reader(file.path)
    try:
        with contextlib.ExitStack() as stack:
            writer = video.Writer(stack.enter_context(writing_results(Path(file.copy or ""))), reader)
            stack.callback(writer.close)

            def draw(frame: _Frame) -> Record:
                if frame.result is not None:
                    writer.write(np.asarray(annotate(frame.item, frame.result)), frame.time)
                return frame.record

            frames = stack.enter_context(contextlib.closing(_inferred(pipeline, _frames_of(file, reader))))
            yield from in_threads(draw, (frame for frame in frames if frame.item is not None), 1, 2)
    except InputError as error:
        yield _fault(_Frame(file, None), error)


def run_live(
    pipeline: Pipeline[Any], files: Mapping[Feed, File], stopped: Callable[[], bool]
) -> Generator[Record, None, None]:
    """The feeds' newest frames share a batch. Nothing is queued behind it, since a frame would age there."""
    runner, writers = runner_of(pipeline), dict[Feed, video.Writer]()
    with contextlib.ExitStack() as stack:
        stack.callback((videos := contextlib.ExitStack()).close)  # They cannot be made again, so a fault keeps them.
        for turn in stack.enter_context(contextlib.closing(newest(list(files), stopped))):
            frames = []
            for feed, new in turn:
                if isinstance(new, InputError):
                    yield _fault(_Frame(files[feed], None), new)
                else:
                    frames.append((feed, new.dropped, _Frame(files[feed], new.pixels, new.number, new.time)))
            if group := [frame for *_, frame in frames]:
                _started(pipeline, group, runner.place([frame.item for frame in group], steady=True))()
            for feed, dropped, frame in frames:
                yield frame.record | {"time": round(frame.time, 4), "dropped": dropped}
                if (target := frame.file.target) and frame.result is not None:
                    if feed not in writers:
                        writers[feed] = video.Writer(videos.enter_context(writing_results(target)), feed.reader, True)
                        videos.callback(writers[feed].close)
                    writers[feed].write(np.asarray(annotate(frame.item, frame.result)), frame.time)
