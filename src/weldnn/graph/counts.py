"""Sizes that depend on the data. Such an axis has a capacity, and a count that says how much of it is in use.

A `Count` stands in a shape where an int would, and has an int's arithmetic. Whatever its bounds do not settle, such as
a comparison or its use as an index, raises `Undecided`, and the node is then traced again with exact sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from weldnn.graph.core import Value
from weldnn.graph.types import INT64

Size = Any
"""An int or a `Count`."""

MOST_PADDED = 1 << 25
"""The most elements of a tensor at its capacity. Beyond that, the count is read, and the capacity fitted to it."""

_serials = itertools.count()


class Undecided(Exception):
    """The work depends on a count's exact value."""


class Unbounded(Undecided):
    """A count's capacity is unknown, or too large to work at."""


@dataclass(eq=False)
class Variable:
    """An int64 scalar of the graph, with what is known of it."""

    value: Value
    low: float = -math.inf
    high: float = math.inf
    below: tuple[Size, ...] = ()
    """Sizes that it never exceeds."""
    serial: int = field(default_factory=lambda: next(_serials))
    derived: dict[Any, Any] = field(default_factory=dict)
    """What has been computed from it, so that equal expressions are equal counts."""


class Count:
    """A whole number plus whole multiples of variables."""

    __array_ufunc__ = None

    def __init__(self, terms: Mapping[Variable, int], offset: int = 0) -> None:
        self.terms, self.offset = dict(sorted(terms.items(), key=lambda term: term[0].serial)), offset
        self.key = (offset, *((variable.serial, factor) for variable, factor in self.terms.items()))
        ends = [sorted((v.low * factor, v.high * factor)) for v, factor in self.terms.items()]
        self.low, self.high = (offset + sum(end) for end in zip(*ends, strict=True))

    @property
    def value(self) -> Value:
        def compute() -> Value:
            terms = (v.value if factor == 1 else v.value * factor for v, factor in self.terms.items())
            total = functools.reduce(operator.add, terms)
            return total + self.offset if self.offset else total

        return _once(("value", self.key), [self], compute)

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Count):
            terms = Counter(self.terms)
            terms.update(other.terms)
            return _linear(terms, self.offset + other.offset)
        return Count(self.terms, self.offset + int(other)) if isinstance(other, int | np.integer) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Count):
            (j, a), (k, b) = sorted((self.factored(), other.factored()), key=lambda pair: pair[1].key)
            ends = [x * y if x and y else 0 for x in bounds(a) for y in bounds(b)]
            return j * k * _derived("mul", a, b, min(ends), max(ends))
        if not isinstance(other, int | np.integer):
            return NotImplemented
        return _linear({v: factor * int(other) for v, factor in self.terms.items()}, self.offset * int(other))

    def __floordiv__(self, other: Size) -> Size:
        if (quotient := divided(self, other)) is not None:
            return quotient
        if isinstance(other, Count) or other <= 0 or self.low < 0:
            raise Undecided
        return _derived("div", self, other, self.low // other, self.high // other if self.high < math.inf else math.inf)

    def factored(self) -> tuple[int, Count]:
        """Its greatest whole factor, and the rest."""
        k = math.gcd(self.offset, *self.terms.values())
        return k, Count({v: factor // k for v, factor in self.terms.items()}, self.offset // k)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return NotImplemented if isinstance(other, Value) else self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __le__(self, other: Size) -> bool:
        return NotImplemented if isinstance(other, Value) else _decided(at_most(self, other), at_most(other + 1, self))

    def __ge__(self, other: Size) -> bool:
        return NotImplemented if isinstance(other, Value) else _decided(at_most(other, self), at_most(self + 1, other))

    def __lt__(self, other: Size) -> bool:
        return NotImplemented if isinstance(other, Value) else not self >= other

    def __gt__(self, other: Size) -> bool:
        return NotImplemented if isinstance(other, Value) else not self <= other

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Count | int | np.integer):
            return False
        return _decided(same(self, other), at_most(self + 1, other) or at_most(other + 1, self))

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.key)

    def _undecided(self, *others: object) -> NoReturn:
        raise Undecided

    __index__ = __int__ = __float__ = __mod__ = __rmod__ = __rfloordiv__ = __truediv__ = __rtruediv__ = _undecided

    def __repr__(self) -> str:
        return f"≤{self.high}"


def _linear(terms: Mapping[Variable, int], offset: int) -> Size:
    left = {variable: factor for variable, factor in terms.items() if factor}
    return Count(left, offset) if left else offset


def _decided(holds: bool, fails: bool) -> bool:
    if not holds and not fails:
        raise Undecided
    return holds


def _once(key: Any, sizes: Iterable[Size], compute: Callable[[], Any]) -> Any:
    derived = next(iter(counts_in(sizes)[0].terms)).derived
    if key not in derived:
        derived[key] = compute()
    return derived[key]


def _key(size: Size) -> Any:
    return size.key if isinstance(size, Count) else (int(size),)


def _derived(function: str, a: Size, b: Size, low: float, high: float) -> Size:
    def compute() -> Size:
        operands = [size.value if isinstance(size, Count) else size for size in (a, b)]
        value = counts_in((a, b))[0].value.builder.map(function, *operands)
        return count_of(value, low, high, (a, b) if function == "min" else ())

    return _once((function, _key(a), _key(b)), (a, b), compute)


def count_of(value: Value, low: float = -math.inf, high: float = math.inf, below: tuple[Size, ...] = ()) -> Size:
    """The size that a tensor of one integer holds."""
    b = value.builder
    return int(low) if low == high else Count({Variable(b.cast(b.reshape(value, ()), INT64), low, high, below): 1})


def counts_in(sizes: Iterable[Size]) -> list[Count]:
    return [size for size in sizes if isinstance(size, Count)]


def bounds(size: Size) -> tuple[float, float]:
    return (size.low, size.high) if isinstance(size, Count) else (size, size)


def capacity(size: Size) -> int:
    if isinstance(size, Count) and size.high > MOST_PADDED << 6:
        raise Unbounded
    return int(bounds(size)[1])


def same(a: Size, b: Size) -> bool:
    """Whether they are equal whatever the data."""
    return _key(a) == _key(b)


def may_equal(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Whether two shapes are equal, as far as can be told before the run. The operator that takes them checks."""
    return len(a) == len(b) and not any(at_most(m + 1, n) or at_most(n + 1, m) for m, n in zip(a, b, strict=True))


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` whatever the data."""
    if bounds(a - b)[1] <= 0:
        return True
    if not isinstance(a, Count) or list(a.terms.values()) != [1]:
        return False
    return any(at_most(above + a.offset, b) for above in next(iter(a.terms)).below)


def minimum(a: Size, b: Size) -> Size:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return _derived("min", *sorted((a, b), key=_key), *map(min, bounds(a), bounds(b)))  # type: ignore[call-arg,arg-type]


def maximum(a: Size, b: Size) -> Size:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return _derived("max", *sorted((a, b), key=_key), *map(max, bounds(a), bounds(b)))  # type: ignore[call-arg,arg-type]


def divided(a: Size, b: Size) -> Size | None:
    """`a / b`, if that leaves no remainder whatever the data."""
    (j, top), (k, bottom) = (size.factored() if isinstance(size, Count) else (size, 1) for size in (a, b))
    if not k or j % k:
        return None
    return j // k * top if same(bottom, 1) else j // k if same(top, bottom) else None


def choose(function: str, a: Size, b: Size, then: Size, otherwise: Size) -> Size:
    """`then` where `a` is "less" than or "equal" to `b`."""
    try:
        return then if {"less": operator.lt, "equal": operator.eq}[function](a, b) else otherwise
    except Undecided:
        pass

    def compute() -> Size:
        builder = counts_in((a, b))[0].value.builder
        x, y, *options = (n.value if isinstance(n, Count) else builder.constant(n, INT64) for n in sizes)
        low, high = zip(bounds(then), bounds(otherwise), strict=True)
        return count_of(builder.map("where", builder.map(function, x, y), *options), min(low), max(high))

    sizes = a, b, then, otherwise
    return _once((function, *map(_key, sizes)), sizes, compute)
