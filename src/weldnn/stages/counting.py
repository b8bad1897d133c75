"""The tracer whose shapes may hold counts. Converters see those; the graph that it builds has the capacities."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from weldnn.graph.builder import Operand
from weldnn.graph.constant import Constant
from weldnn.graph.core import Value
from weldnn.graph.counts import MOST_PADDED, Size, Unbounded, count_of, counts_in
from weldnn.graph.op import Composite, Op, Primitive, as_tuple
from weldnn.graph.ops.shape import Pad, Reshape, Slice
from weldnn.graph.trace import Tracer
from weldnn.graph.types import INT64, Array, DType, TensorType, require
from weldnn.stages import numbers, padding
from weldnn.stages.padding import Padded


class Unknown(Exception):
    """The contents of a value are needed, and only a run can give them."""

    def __init__(self, value: Counted) -> None:
        self.value = value


class Counted(Value):
    __slots__ = ("from_data", "numbers", "padded")

    def __init__(self, b: Counting, type: TensorType, padded: Value | None, from_data: bool = False) -> None:
        super().__init__(b, "", type)
        self.padded = padded
        """The graph's own value, at its capacity. One that has `numbers` gets it only if it is needed."""
        self.numbers: Array | None = None
        """The contents of a small tensor of integers, as ints and counts."""
        self.from_data = from_data
        """Whether it comes from floats. Integers that the caller feeds are settings, and each gets its own plan."""


class Counting(Tracer):
    def __init__(self, plain: Tracer | None = None, rules: Callable[..., list[Padded]] = padding.apply) -> None:
        super().__init__()
        self.plain, self._rules = plain or Tracer(), rules
        self.assumes = self.plain.assumes
        self.answers: Iterator[Constant] = iter(())
        self.fitted = False
        """Whether capacities have been fitted to the counts, so that no tensor is too large to work at."""
        self.exact = False
        """Whether operators are to be given no counts among their settings."""
        self._computed: dict[Any, tuple[Value, ...]] = {}

    def wrap(self, constant: Constant) -> Value:
        value = Counted(self, constant.type, self.plain.wrap(constant))
        value.constant = constant
        return value

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        if not isinstance(array, np.ndarray) and (given := np.asarray(array)).dtype == object:
            return self.of_numbers(given, INT64) if dtype is None else self.cast(self.of_numbers(given, INT64), dtype)
        return super().constant(array, dtype)

    def of_numbers(self, given: Array, dtype: DType, padded: Value | None = None, from_data: bool = True) -> Value:
        if not counts_in(given.flat):
            return self.constant(given.astype(dtype), dtype)
        value = Counted(self, TensorType(dtype, given.shape), padded, from_data)
        value.numbers = given
        return value

    def of_padded(self, x: Padded, from_data: bool) -> Value:
        if x.value.constant and not x.counted:
            return self.wrap(x.value.constant)
        return Counted(self, TensorType(x.value.dtype, x.shape), x.value, from_data)

    def padded(self, x: Any) -> Padded:
        if x.padded is None:
            parts = [self.plain.reshape(padding.scalar(self.plain, n), (1,)) for n in x.numbers.flat]
            x.padded = self.plain.cast(self.plain.reshape(self.plain.concat(parts, 0), x.shape), x.dtype)
        return Padded(x.padded, x.shape)

    def known(self, value: Value) -> Array:
        if constant := value.constant or next(self.answers, None):
            return constant.array
        assert isinstance(value, Counted)
        if counts_in(value.shape):
            raise padding.Undecided
        raise Unknown(value)

    def sizes(self, value: Value) -> list[Size] | None:
        found = None if self.exact or value.constant else self._numbers(value)
        return None if found is None else list(found.flat)

    def count(self, value: Value, most: int) -> Size:
        return count_of(self.padded(value).value, 0, most)

    def assume(self, size: Size) -> None:
        self.plain.assume(size)

    def reshape(self, x: Operand, sizes: Iterable[Size]) -> Value:
        return self.apply(Reshape(tuple(map(_size, sizes))), x)

    def slice(self, x: Operand, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
        return self.apply(Slice(axis, _size(start), _size(stop), step), x)

    def pad(self, x: Operand, pads: Iterable[Sequence[Size]], mode: str = "constant", value: float = 0) -> Value:
        return self.apply(Pad(tuple((_size(before), _size(after)) for before, after in pads), mode, value), x)

    def apply_many(self, op: Op, inputs: Iterable[Operand | None], count: int) -> tuple[Value, ...]:
        values = self._values(inputs)
        if isinstance(op, Composite):
            return as_tuple(op.expand(self, *values))
        assert isinstance(op, Primitive)
        require(all(isinstance(x, Counted) for x in values), "an input is missing, or is a sequence")
        # Exporters repeat masks and shape arithmetic, and only what is computed once has one count.
        key = op, *(x.constant.key if x.constant else x for x in values)
        if key in self._computed:
            return self._computed[key]
        results = self._primitive(op, values)
        if results[0].dtype.kind != "f":
            self._computed[key] = results
        return results

    def _primitive(self, op: Primitive, values: tuple[Counted, ...]) -> tuple[Value, ...]:
        from_data = any(x.from_data or (x.dtype.kind == "f" and not x.constant) for x in values)
        if counts_in(_flattened([*vars(op).values(), *(x.shape for x in values)])):
            results = self._rules(self.plain, op, list(map(self.padded, values)))
            if not self.fitted and any(y.counted and math.prod(y.value.shape) > MOST_PADDED for y in results):
                raise Unbounded
            return tuple(self.of_padded(y, from_data) for y in results)
        if arithmetic := self._arithmetic(op, values):
            return (arithmetic,)
        plain = self.plain.apply_many(op, [self.padded(x).value for x in values], 1)
        return tuple(self.of_padded(Padded(y, y.shape), from_data) for y in plain)

    def _arithmetic(self, op: Primitive, values: tuple[Counted, ...]) -> Value | None:
        if all(x.constant for x in values) or not all(numbers.is_small(x.type) for x in values):
            return None
        types = [x.type for x in values]
        result, operands = (op := op.bind(types)).infer(*types), list(map(self._numbers, values))
        if not isinstance(result, TensorType) or not numbers.is_small(result) or any(x is None for x in operands):
            return None
        if (found := numbers.compute(op, operands, result)) is None:  # type: ignore[arg-type]
            return None
        whole = [x.padded for x in values] if result.size > 1 else [None]
        return self.of_numbers(found, result.dtype, self.plain.apply(op, *whole) if all(whole) else None)

    def _numbers(self, x: Any) -> Array | None:
        if not numbers.is_small(x.type):
            return None
        if x.constant:
            return x.constant.array.astype(INT64).astype(object)
        if x.numbers is None and x.from_data and x.dtype.kind == "i":
            flat = self.plain.reshape(x.padded, (x.type.size,))
            each = [count_of(self.plain.slice(flat, 0, i, i + 1)) for i in range(x.type.size)]
            x.numbers = np.array(each, object).reshape(x.shape)
        return x.numbers


def _size(size: Any) -> Size:
    return int(size) if isinstance(size, np.integer) else size


def _flattened(things: Iterable[Any]) -> Iterator[Any]:
    for thing in things:
        if isinstance(thing, tuple):
            yield from _flattened(thing)
        else:
            yield thing
