"""Reductions, and the statistics of a normalisation.

A tile's rows are results and its columns run along the reduced axes, whichever of the two is contiguous. A long
reduction is split between programs, and the last of them to finish combines their parts in a fixed order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import BOOL
from weldnn.graph.ops.reduce import Normalize, neutral
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, Reader, filled, read, store
from weldnn.kernels.common.call import Aligned, Call, Counters, Real, Scratch, Size, Target, Task, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import arrives_last, begin, quick_reciprocal, release, spend_registers, widen


class Config(NamedTuple):
    rows: int
    columns: int
    warps: int
    split: int


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "max":
        return scalar.max(a, b)
    elif KIND == "min":
        return scalar.min(a, b)
    elif KIND == "prod":
        return a * b
    else:
        return a + b


@triton.jit
def along_rows(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Reduces each row of a tile to one column. NaN spreads."""
    if KIND == "prod":
        return tl.reduce(x, 1, _product, keep_dims=True)
    elif KIND == "max" or KIND == "min":
        extreme = (tl.max(x, 1, keep_dims=True) if KIND == "max" else tl.min(x, 1, keep_dims=True)).to(x.dtype)
        if x.dtype.is_floating():
            extreme = tl.where(tl.max((x != x).to(tl.int32), 1, keep_dims=True) > 0, float("nan"), extreme)
        return extreme
    else:
        return tl.sum(x, 1, keep_dims=True).to(x.dtype)


@triton.jit
def _start(schedule: tl.tensor, height: int, length: int, parts: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """This program's tile, its rows with their mask, which part it does, that part's first columns and its steps."""
    index = begin(schedule)
    block, part = index // parts, index % parts
    m = (block * BM + tl.arange(0, BM))[:, None]
    steps = (length + BN * parts - 1) // (BN * parts)
    return block, m, m < height, part, (part * steps * BN + tl.arange(0, BN))[None, :], steps


@triton.jit
def _four(x: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Four steps' tiles with their masks. Loading them together keeps enough in flight."""
    found: tl.tuple = ()
    for i in tl.static_range(4):
        at = c + i * c.shape[1]
        found = found + ((read(x, m, at, rows, at < end), at < end),)
    return found


@triton.jit
def reduce(
    schedule: tl.tensor,
    x: tl.tuple,
    out: tl.tuple,
    partials: tl.tensor,
    counters: tl.tensor,
    height: int,
    length: int,
    parts: int,
    KIND: tl.constexpr,
    NEUTRAL: tl.constexpr,
    IS_BOOL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    spend_registers()
    block, m, rows, part, c, steps = _start(schedule, height, length, parts, BM, BN)
    empty = filled(x[1], NEUTRAL, BM, BN)
    lanes = empty
    for step in range(0, steps, 4):
        found = _four(x, m, c + step * BN, rows, tl.minimum(length, (part + 1) * steps * BN))
        for i in tl.static_range(4):
            lanes = _combine(lanes, tl.where(found[i][1], widen(found[i][0]), empty), KIND)
    release(schedule)
    result = along_rows(lanes, KIND)
    last = True
    if partials is not None:
        tl.store(partials + part * height + m, result, rows)
        last = arrives_last(counters + block, parts)
    if last:
        if partials is not None:
            lanes = empty
            for first in range(0, parts, BN):
                p = first + tl.arange(0, BN)[None, :]
                found = tl.load(partials + p * height + m, rows & (p < parts), cache_modifier=".cg")
                lanes = _combine(lanes, tl.where(p < parts, found, empty), KIND)
            result = along_rows(lanes, KIND)
        if KIND == "mean":
            result = result / length
        store(out, (result != 0 if IS_BOOL else result,), m, m * 0, rows, rows)


@triton.jit
def arg_extreme(
    schedule: tl.tensor,
    x: tl.tuple,
    out: tl.tuple,
    height: int,
    length: int,
    KIND: tl.constexpr,
    NEUTRAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """The position of the first maximum or minimum, or of the first NaN."""
    _, m, rows, _, c, steps = _start(schedule, height, length, 1, BM, BN)
    best = filled(x[1], NEUTRAL, BM, BN)
    where = tl.broadcast_to(c, (BM, BN))
    for step in range(steps):
        at = c + step * BN
        value = widen(read(x, m, at, rows, at < length))
        wins = (at < length) & (best == best) & ~(value <= best if KIND == "max" else value >= best)
        best, where = tl.where(wins, value, best), tl.where(wins, at, where)
    found = (best == along_rows(best, KIND)) | (best != best)
    store(out, (tl.min(tl.where(found, where, length), 1, keep_dims=True).to(tl.int64),), m, m * 0, rows, rows)


@triton.jit
def _pool_lanes(count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """The mean and the sum of squared deviations of each row, from those of its lanes."""
    pooled = tl.sum(count * mean, 1, keep_dims=True) / tl.maximum(tl.sum(count, 1, keep_dims=True), 1.0)
    return pooled, tl.sum(squares + count * (mean - pooled) * (mean - pooled), 1, keep_dims=True)


@triton.jit
def normalizing_factor(variance: tl.tensor, eps: tl.tuple) -> tl.tensor:
    deviation = tl.sqrt_rn(variance + eps[0]) + eps[1]
    return tl.where(deviation == 0, 0.0, 1.0 / deviation)


@triton.jit
def moments(
    schedule: tl.tensor,
    x: tl.tuple,
    out: tl.tuple,
    partials: tl.tensor,
    counters: tl.tensor,
    eps: tl.tuple,
    height: int,
    length: int,
    parts: int,
    ALONE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Welford's method in each lane, on distances from the group's first element: accurate however far from zero."""
    if ALONE:
        spend_registers()
    block, m, rows, part, c, steps = _start(schedule, height, length, parts, BM, BN)
    pivot = widen(read(x, m, m * 0, rows, rows))
    mean, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for step in range(0, steps, 4):
        found = _four(x, m, c + step * BN, rows, tl.minimum(length, (part + 1) * steps * BN))
        for i in tl.static_range(4):
            delta = tl.where(found[i][1], widen(found[i][0]) - pivot - mean, 0.0)
            share = quick_reciprocal(step + (i + 1.0))
            mean += delta * share
            squares += delta * delta * ((step + i) * share)
    release(schedule)
    count = tl.minimum(tl.maximum(length - c + BN - 1, 0) // BN, steps).to(tl.float32)
    offset, spread = _pool_lanes(count, mean, squares)
    last = True
    if partials is not None:
        tl.store(partials + 2 * part * height + m, offset, rows)
        tl.store(partials + (2 * part + 1) * height + m, spread, rows)
        last = arrives_last(counters + block, parts)
    if last:
        if partials is not None:
            count, mean, squares = count * 0.0, tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
            for first in range(0, parts, BN):
                p = first + tl.arange(0, BN)[None, :]
                more = tl.minimum(tl.maximum(length - p * steps * BN, 0), steps * BN).to(tl.float32)
                delta = tl.load(partials + 2 * p * height + m, rows & (p < parts), 0.0, cache_modifier=".cg") - mean
                squares += tl.load(partials + (2 * p + 1) * height + m, rows & (p < parts), 0.0, cache_modifier=".cg")
                weight = more / tl.maximum(count + more, 1.0)
                mean += delta * weight
                squares += delta * delta * count * weight
                count += more
            offset, spread = _pool_lanes(count, mean, squares)
        store(out, (pivot, offset, normalizing_factor(spread / length, eps)), m, m * 0, rows, rows)


def contiguous_rows(x: Reader) -> int:
    """How many of a frame's rows lie side by side in memory."""
    rows, _ = x.frame.modes(x.tensor.layout)
    return rows[-1].size if rows and rows[-1].stride == 1 else 1


@dataclass(frozen=True)
class Reduction(Task[Config]):
    kind: str | Normalize
    """One of `REDUCTIONS`, or the normalisation whose statistics are wanted."""
    x: Reader
    out: Epilogue

    @property
    def _splits(self) -> bool:
        return self.kind not in ("argmax", "argmin")

    def _is_alone(self, config: Config) -> bool:
        """Whether each program of these moments has an SM to itself. Pieces that are read again overlap others."""
        is_large = config.split > 1 and config.rows * config.columns > 2048
        return isinstance(self.kind, Normalize) and is_large and not self.x.again

    def configs(self, target: Target) -> Sequence[Config]:
        return self._configs(self.x.frame.width, target)

    def usual(self, target: Target) -> Sequence[Config]:
        """Where the rows are channels, the length is a number of pixels."""
        lengths = [max(self.x.frame.width << n >> 3, 1) for n in range(7)] if contiguous_rows(self.x) > 1 else []
        return list(dict.fromkeys(self._configs(length, target)[0] for length in lengths))

    def _configs(self, length: int, target: Target) -> Sequence[Config]:
        height, run = self.x.frame.height, contiguous_rows(self.x)
        if target.interpreted:
            columns = min(power_of_two(length), 2048)
            return [Config(min(power_of_two(height), 32768 // columns), columns, 4, 1)]
        configs = []
        for size, warps, widest, fill in (
            (2048, 8, 32, 1),
            (4096, 8, 32, 1),
            (2048, 8, 32, 2),
            (2048, 8, 16, 1),
            (4096, 16, 16, 1),
            (1024, 4, 64, 4),
            (4096, 16, 8, 0),
        ):
            rows = min(power_of_two(run), widest)
            columns = min(power_of_two(length), size // rows)
            rows = min(size // columns, power_of_two(height))
            wanted = fill * target.sms // cdiv(height, rows) if self._splits else 1
            split = max(1, min(wanted, length // (4 * columns), 4 * columns))
            configs.append(Config(rows, columns, warps, split if split > 2 or length > 32 * columns else 1))
        if run >= 64 and length <= 256 and height >= 128 * target.sms:  # Many short sums, as in a batch's last pooling.
            configs.insert(0, configs.pop(5))
        elif self._is_alone(configs[1]) and target.arch == 90:
            configs.insert(0, configs.pop(1))
        return list(dict.fromkeys(configs))

    def call(self, config: Config) -> Call:
        height, length, element = self.x.frame.height, self.x.frame.width, self.x.tensor.element
        blocks, split = cdiv(height, config.rows), config.split > 1
        arguments: dict[str, object] = {
            "x": self.x,
            "out": self.out,
            "height": Aligned(height),
            "length": Size(length) if contiguous_rows(self.x) > 1 else Aligned(length),
            "BM": config.rows,
            "BN": config.columns,
        }
        if self._splits:
            partial = element.accumulator
            arguments["partials"] = Scratch(partial, 2 * config.split * height) if split else None
            arguments["counters"] = Counters(blocks) if split else None
            arguments["parts"] = Size(config.split) if split else 1
        if isinstance(self.kind, Normalize):
            function = moments
            arguments["eps"] = Real(self.kind.eps), Real(self.kind.eps_outside)
            arguments["ALONE"] = self._is_alone(config)
        else:
            function = reduce if self._splits else arg_extreme
            arguments["KIND"] = self.kind.removeprefix("arg")
            arguments["NEUTRAL"] = neutral(self.kind, element.accumulator.dtype)
            if self._splits:
                arguments["IS_BOOL"] = element is BOOL
        return Call(function, (blocks * config.split,), arguments, config.warps)
