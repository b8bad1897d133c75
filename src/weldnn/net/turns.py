"""How threads share a network: one runs at a time, and another may plan meanwhile."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

from weldnn.errors import InputError


class Turns:
    """Whoever needs both locks takes `planning` first."""

    def __init__(self) -> None:
        self.planning, self.running, self.closed = threading.Lock(), threading.RLock(), False
        _ALL.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise InputError("the network is closed")

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """Exchanges `running`, which the thread holds once, for `planning`."""
        try:
            self.running.release()
            with self.planning:
                self.check_open()
                yield
        finally:
            self.running.acquire()


_ALL: weakref.WeakSet[Turns] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """The thread that held a lock does not exist in the child."""
    for turns in _ALL:
        turns.planning, turns.running = threading.Lock(), threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
