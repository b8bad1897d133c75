"""A least-recently-used cache of things that must be closed."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    def __init__(self, is_full: Callable[[Collection[T]], bool]) -> None:
        self._is_full, self._held = is_full, OrderedDict[object, Any]()

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[T]:
        return iter(self._held.values())

    def get(self, key: object) -> T | None:
        if key in self._held:
            self._held.move_to_end(key)
        return self._held.get(key)

    def add(self, key: object, value: T) -> T:
        """Closes what it replaces, and the oldest until there is room."""
        if key in self._held:
            self._held.pop(key).close()
        while self._held and self._is_full(self._held.values()):
            self._held.popitem(last=False)[1].close()
        self._held[key] = value
        return value

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
