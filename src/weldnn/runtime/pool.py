"""What a run lends out, and uses again when the borrower goes.

Python swallows a Ctrl-C that comes during a finaliser. So what happens on every run has none: a loan's end is only
noted, by a callback that is written in C.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Pool(Generic[T]):
    """One thread uses it at a time, but loans may go on any.

    With `settle`, things that come back are set aside until there are `batch` of them, and one call of it frees those.
    """

    def __init__(self, make: Callable[[], T], settle: Callable[[], object] | None = None, batch: int = 0) -> None:
        self._make, self._settle, self._batch = make, settle, batch
        self._free, self._aside = list[T](), list[T]()
        self._lent: dict[weakref.ref[Any], T] = {}
        self._ended: deque[weakref.ref[Any]] = deque()

    @property
    def lent(self) -> int:
        return len(self._lent) - len(self._ended)

    def lend(self) -> T:
        """A twin of a free or new thing, which keeps the thing alive."""
        returned = [self._lent.pop(self._ended.popleft()) for _ in range(len(self._ended))]
        (self._aside if self._settle else self._free).extend(returned)
        if self._settle and not self._free and len(self._aside) >= self._batch:
            self._settle()
            self._free, self._aside = self._aside[: self._batch], []
        thing = self._free.pop() if self._free else self._make()
        loan = object.__new__(type(thing))
        loan.__dict__ = vars(thing) | {"_original": thing}
        self._lent[weakref.ref(loan, self._ended.append)] = thing
        return loan

    def close(self) -> list[T]:
        """Lets go of every thing, and gives them. One that is lent lasts as long as its loan."""
        things = [*self._free, *self._aside, *self._lent.values()]
        for held in self._free, self._aside, self._lent, self._ended:
            held.clear()
        return things
