"""A pipeline's run over files: the same in one process and in each of Ray's workers."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from weldnn.errors import InputError
from weldnn.files import writing_results
from weldnn.graph.types import Array
from weldnn.jobs import video
from weldnn.jobs.drawing import annotate
from weldnn.jobs.files import File
from weldnn.jobs.records import Record, describe, text
from weldnn.pictures.pipeline import Pipeline
from weldnn.pictures.pixels import pixels

_THREADS = min(8, os.cpu_count() or 1)


@dataclass
class _Frame:
    file: File
    pixels: Array | None = None
    error: str | None = None
    number: int | None = None
    time: float = 0
    result: Any = None


def run(pipeline: Pipeline[Any], files: Iterable[File]) -> Iterator[Record]:
    """A record for each photo and frame and for each fault, in order. Other threads decode and draw meanwhile."""
    for videos, group in itertools.groupby(files, lambda file: file.is_video):
        if videos:
            for file in group:
                yield from _run_video(pipeline, file)
        else:
            frames = _inferred(pipeline, _in_threads(_read_photo, group, _THREADS, pipeline.batch + _THREADS))
            yield from _in_threads(lambda frame: _finish_photo(pipeline, frame), frames, _THREADS, _THREADS)


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int, ahead: int) -> Iterator[Any]:
    """`map`, at most so many items ahead of its reader."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Any]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _inferred(pipeline: Pipeline[Any], frames: Iterable[_Frame]) -> Iterator[_Frame]:
    frames = iter(frames)
    while batch := list(itertools.islice(frames, pipeline.batch)):
        _infer(pipeline, [frame for frame in batch if frame.pixels is not None])
        yield from batch


def _infer(pipeline: Pipeline[Any], frames: list[Any]) -> None:
    try:
        for frame, result in zip(frames, pipeline([frame.pixels for frame in frames]), strict=True):
            frame.result = result
    except InputError as error:
        if len(frames) == 1:
            frames[0].error = f"{frames[0].file.path}: {error}"
        else:  # Only the picture at fault is to be reported.
            for frame in frames:
                _infer(pipeline, [frame])


def _record(pipeline: Pipeline[Any], frame: _Frame) -> Record:
    record: Record = {"input": text(frame.file.path)} | ({} if frame.number is None else {"frame": frame.number})
    if frame.error or frame.pixels is None:
        return record | {"error": text(frame.error)}
    record |= {"width": frame.pixels.shape[1], "height": frame.pixels.shape[0], "device": pipeline.device}
    record |= describe(frame.result, pipeline.labels)
    return record | ({"saved": text(frame.file.target)} if frame.file.target else {})


def _save(image: Image.Image, path: Path) -> None:
    options: dict[str, Any] = {} if path.suffix.lower().startswith(".tif") else {"quality": 92, "compress_level": 1}
    with writing_results(path) as partial:
        try:
            image.save(partial, **options)
        except ValueError as error:  # The picture is too large for the format.
            raise OSError(error) from None


def _read_photo(file: File) -> _Frame:
    try:
        return _Frame(file, pixels(file.path))
    except InputError as error:
        return _Frame(file, error=str(error))


def _finish_photo(pipeline: Pipeline[Any], frame: _Frame) -> Record:
    if frame.file.target and frame.file.mask and frame.pixels is not None and not frame.error:
        try:
            _save(annotate(frame.pixels, frame.result), frame.file.target)
            if isinstance(mask := frame.result, np.ndarray):
                _save(Image.fromarray(mask if mask.dtype == np.uint8 else mask.astype(np.uint16)), frame.file.mask)
        except InputError as error:
            frame.error = str(error)
    return _record(pipeline, frame)


def _read_video(file: File, reader: video.Reader) -> Iterator[_Frame]:
    try:
        for number, (picture, time) in enumerate(reader):
            yield _Frame(file, picture, number=number, time=time)
    except InputError as error:
        yield _Frame(file, error=str(error))


def _run_video(pipeline: Pipeline[Any], file: File) -> Iterator[Record]:
    reader, ahead = video.Reader(file.path), 2 * pipeline.batch
    source = _read_video(file, reader)
    try:
        with contextlib.ExitStack() as stack:
            writer = None
            if file.target:
                writer = video.Writer(stack.enter_context(writing_results(file.target)), reader)
                stack.callback(writer.close)

            def finish(frame: _Frame) -> Record:
                if writer and frame.pixels is not None and not frame.error:
                    writer.write(np.asarray(annotate(frame.pixels, frame.result)), frame.time)
                return _record(pipeline, frame)

            decoded: Any = _in_threads(lambda _: next(source, None), itertools.repeat(None), 1, ahead)
            stack.callback(decoded.close)
            yield from _in_threads(finish, _inferred(pipeline, itertools.takewhile(bool, decoded)), 1, ahead)
    except InputError as error:
        yield _record(pipeline, _Frame(file, error=str(error)))
