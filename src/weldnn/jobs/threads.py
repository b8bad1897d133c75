"""Iterators that other threads work on meanwhile."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_threads(
    function: Callable[[Any], T], items: Iterable[Any], threads: int, ahead: int
) -> Generator[T, None, None]:
    """`map`, at most so many items ahead of its reader."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[T]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def merged(sources: Iterable[Iterator[T]], threads: int, ahead: int) -> Generator[T, None, None]:
    """The items of so many sources at a time as they come, each source's in order. Closing it closes those."""
    items: queue.Queue[Any] = queue.Queue(ahead)
    sources, taking, stopping = iter(sources), threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stopping.is_set():
                with taking:
                    source: Any = next(sources, None)
                if source is None:
                    break
                try:
                    for item in source:
                        items.put((True, item))
                        if stopping.is_set():
                            break
                finally:
                    source.close()
        except BaseException as error:
            items.put((False, error))
        else:
            items.put((False, None))

    workers = [threading.Thread(target=work, name="weldnn-job", daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        while threads:
            is_item, thing = items.get()
            if is_item:
                yield thing
            elif thing:
                raise thing
            threads -= not is_item
    finally:
        stopping.set()
        while any(worker.is_alive() for worker in workers):
            try:
                items.get(timeout=0.01)
            except queue.Empty:
                continue


def ahead(source: Iterator[T], count: int) -> Generator[T, None, None]:
    """A generator that a thread of its own runs."""
    return merged([source], 1, count)
