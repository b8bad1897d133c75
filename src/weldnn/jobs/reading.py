"""Reading many small JPEG files in worker processes.

A thread gives up the interpreter's lock at each system call, and then waits for it. So it reads only while the job's
other threads are idle, and fewer files than a GPU decodes.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Generator, Sequence
from typing import Any

from weldnn.jobs.threads import in_threads
from weldnn.pictures.jpeg import SUFFIXES, Jpeg, ordinary_jpeg
from weldnn.pictures.sources import CORES
from weldnn.workers import Stopped, workers

_WORKERS, _CLOSE_ON_EXEC = 4, 1
_FILES_AT_ONCE, _BYTES_AT_ONCE = 64, 24 << 20
_WHILE_STARTING = 2048
"""About how many files the caller reads in the time that a worker takes to start."""


def read_ahead(paths: Sequence[str]) -> Generator[Jpeg | str, None, None]:
    """Each path, or in its place the ordinary JPEG file that is there."""
    if len(paths) < 2 * _WHILE_STARTING or CORES < _WORKERS or not sys.executable:
        yield from paths
        return

    def read(numbered: tuple[int, int]) -> Sequence[Jpeg | str]:
        number, first = numbered
        some, memory = paths[first : first + _FILES_AT_ONCE], memories[number % len(memories)]
        try:
            found, nbytes = call(_read_into, memory, some)
        except Stopped:
            return some
        data = os.pread(memory, nbytes, 0)
        return [Jpeg(data, path, *rest) if rest else path for path, rest in zip(some, found, strict=True)]

    with contextlib.ExitStack() as stack:
        create = ctypes.CDLL(None).memfd_create  # conda's builds of Python lack `os.memfd_create`.
        memories = [
            stack.enter_context(open(create(b"weldnn", _CLOSE_ON_EXEC), "wb")).fileno() for _ in range(2 * _WORKERS)
        ]
        call = stack.enter_context(workers(descriptors=memories, at_once=_WORKERS))
        yield from paths[:_WHILE_STARTING]
        firsts = enumerate(range(_WHILE_STARTING, len(paths), _FILES_AT_ONCE))
        for some in stack.enter_context(contextlib.closing(in_threads(read, firsts, _WORKERS, len(memories) - 1))):
            yield from some


def _read_into(memory: int, paths: Sequence[str]) -> tuple[list[Any], int]:
    """The rest of each `Jpeg`'s fields, and the bytes written. The caller reads what is large, odd or at fault."""
    found: list[Any] = [None] * len(paths)
    end = 0
    for index, path in enumerate(paths):
        with contextlib.suppress(OSError, ValueError):
            # A pipe has the size 0, and opening it would end it.
            if path.lower().endswith(SUFFIXES) and 0 < os.stat(path).st_size <= _BYTES_AT_ONCE - end:
                with open(path, "rb", buffering=0) as file:
                    jpeg = ordinary_jpeg(file.read(), path)
                if jpeg and os.pwrite(memory, jpeg.encoded, end) == jpeg.end:
                    found[index] = jpeg.height, jpeg.width, jpeg.orientation, end, (end := end + jpeg.end)
    return found, end
