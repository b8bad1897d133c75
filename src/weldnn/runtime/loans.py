"""What a run lends out, and gets back when the borrower goes.

Python swallows a Ctrl-C that comes during a finaliser. So what happens on every run has none: a borrower's end is only
noted, by a callback that is written in C.
"""

import weakref
from collections import deque
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Borrower = TypeVar("Borrower")


class Loans(Generic[T]):
    """One thread uses it at a time, but borrowers may go on any. Each must itself keep its thing alive."""

    def __init__(self) -> None:
        self._things: dict[weakref.ref[Any], T] = {}
        self._ended: deque[weakref.ref[Any]] = deque()

    def __len__(self) -> int:
        return len(self._things) - len(self._ended)

    def lend(self, thing: T, borrower: Borrower) -> Borrower:
        self._things[weakref.ref(borrower, self._ended.append)] = thing
        return borrower

    def take_back(self) -> list[T]:
        """The things whose borrowers have gone since the last call."""
        return [self._things.pop(self._ended.popleft()) for _ in range(len(self._ended))]

    def forget(self) -> None:
        self._things.clear()
        self._ended.clear()
