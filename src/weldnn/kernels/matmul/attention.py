"""Attention in one launch. The softmax is kept up to date over blocks of keys, so the scores never reach memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import FP32, Element
from weldnn.graph.ops.attention import Attention
from weldnn.kernels.common.access import Epilogue, store
from weldnn.kernels.common.call import Aligned, Call, Real, Size, Target, Task, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin, dot, narrow, release, widen
from weldnn.kernels.common.layout import Mode
from weldnn.kernels.common.tensor import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))

_DEEPEST = 256
"""The bytes of a query, and of a row of the result, that a program holds. Longer ones are taken in parts."""
_TAIL = 16
"""A class token leaves one key over, or a few."""


class Config(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    depth: int = 0
    """If not 0, how much of a query is multiplied at a time."""
    tail: int = 0
    """If not 0, the keys that fill no whole block are at most this many, and take a smaller step of their own."""


class Matrices(NamedTuple):
    """An operand. It is no `Reader`, whose divisions would be repeated for every block of keys."""

    data: Any
    batch: Any
    """The size and stride of each mode of the leading axes, innermost first."""
    down: Any
    across: Any


@triton.jit
def _start(x: tl.tuple, matrix: tl.tensor) -> tl.tensor:
    start = x.data
    for i in tl.static_range(len(x.batch)):
        start += matrix % x.batch[i][0] * x.batch[i][1]
        matrix = matrix // x.batch[i][0]
    return start


@triton.jit
def _block(x: tl.tuple, start: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int) -> tl.tensor:
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(start + rows[:, None] * x.down + columns[None, :] * x.across, inside, 0)


@triton.jit
def _factor(block: tl.tensor, CONVERT: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    if CONVERT:
        return narrow(widen(block), ELEMENT)
    else:
        return block


@triton.jit
def _take_in(
    state: tl.tuple, scores: tl.tensor, values: tl.tensor, NATURAL: tl.constexpr, ELEMENT: tl.constexpr
) -> tl.tuple:
    """Each query's highest score, sum of weights and weighted sum of values, after one more block of keys."""
    peak, total, result = state
    highest = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(highest == float("-inf"), 0.0, highest)
    if NATURAL:
        weights, fade = tl.exp2((scores - shift[:, None]) * LOG2_E), tl.exp2((peak - shift) * LOG2_E)
    else:
        weights, fade = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
    result = dot(narrow(weights, ELEMENT), values, result * fade[:, None], ELEMENT)
    return highest, total * fade + tl.sum(weights, 1), result


@triton.jit
def attention(
    schedule: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    bias: tl.tuple,
    out: tl.tuple,
    scale: float,
    queries: int,
    keys: int,
    depth: int,
    width: int,
    ZERO_IF_MASKED: tl.constexpr,
    DEEP: tl.constexpr,
    CONVERT: tl.constexpr,
    ELEMENT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BE: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    """Without a bias, `scale` includes log2(e). With one it cannot: a mask of the lowest float would overflow."""
    index = begin(schedule)
    down, across = (queries + BM - 1) // BM, (width + BE - 1) // BE
    matrix = index // (down * across)
    m = index // across % down * BM + tl.arange(0, BM)
    e = index % across * BE + tl.arange(0, BE)
    d = tl.arange(0, BD).to(index.dtype)
    q_start, k_start, v_start = _start(q, matrix), _start(k, matrix), _start(v, matrix)
    if bias is not None:
        bias_start = _start(bias, matrix)
    if not DEEP:
        query = _factor(_block(q, q_start, m, queries, d, depth), CONVERT, ELEMENT)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    result = tl.zeros((BM, BE), tl.float32)
    end = keys // BN * BN if TAIL else keys
    if TAIL:  # It is loaded now, since no later step would hide the wait.
        last = end + tl.arange(0, TAIL).to(index.dtype)
        last_key = _factor(_block(k, k_start, last, keys, d, depth), CONVERT, ELEMENT)
        last_values = _factor(_block(v, v_start, last, keys, e, width), CONVERT, ELEMENT)
    for first in range(0, end, BN):
        n = first + tl.arange(0, BN).to(index.dtype)
        scores = tl.zeros((BM, BN), tl.float32)
        if DEEP:
            for part in range(0, depth, BD):
                left = _factor(_block(q, q_start, m, queries, part + d, depth), CONVERT, ELEMENT)
                right = _factor(_block(k, k_start, n, keys, part + d, depth), CONVERT, ELEMENT)
                scores = dot(left, tl.trans(right), scores, ELEMENT)
        else:
            key = _factor(_block(k, k_start, n, keys, d, depth), CONVERT, ELEMENT)
            scores = dot(query, tl.trans(key), scores, ELEMENT)
        scores *= scale
        if bias is not None:
            scores += widen(_block(bias, bias_start, m, queries, n, keys))
        if not TAIL:
            scores = tl.where(n[None, :] < keys, scores, float("-inf"))
        values = _factor(_block(v, v_start, n, keys, e, width), CONVERT, ELEMENT)
        peak, total, result = _take_in((peak, total, result), scores, values, bias is not None, ELEMENT)
    if TAIL:
        rest = dot(query, tl.trans(last_key), tl.zeros((BM, TAIL), tl.float32), ELEMENT) * scale
        if bias is not None:
            rest += widen(_block(bias, bias_start, m, queries, last, keys))
        rest = tl.where(last[None, :] < keys, rest, float("-inf"))
        peak, total, result = _take_in((peak, total, result), rest, last_values, bias is not None, ELEMENT)
    release(schedule)
    if ZERO_IF_MASKED:
        total = tl.where(total == 0, 1.0, total)
    result *= (1.0 / total)[:, None]
    store(out, (result,), (matrix * queries + m)[:, None], e[None, :], m[:, None] < queries, e[None, :] < width)


@dataclass(frozen=True)
class FusedAttention(Task[Config]):
    """The last two axes of each operand have one stride each."""

    op: Attention
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    out: Epilogue
    element: Element

    def _held(self, size: int) -> int:
        return min(max(power_of_two(size), 16), _DEEPEST // self.element.size)

    def _programs(self, config: Config) -> int:
        *batch, queries, width = self.out.frame.shape
        return math.prod(batch) * cdiv(queries, config.queries) * cdiv(width, self._held(width))

    def configs(self, target: Target) -> Sequence[Config]:
        if target.interpreted:
            shapes = [(256, 256, 4, 1)]
        elif not target.tensor_cores:
            return [Config(32, 32, 4, 1, 16), Config(64, 16, 4, 1, 16), Config(16, 32, 2, 1, 16)]
        elif self.element is FP32:  # Each operand is held twice, as a leading part and a remainder.
            shapes = [(64, 32, 4, 2), (32, 32, 2, 2), (64, 64, 4, 2), (16, 32, 2, 2)]
        else:
            shapes = [(64, 64, 4, 2), (32, 64, 2, 2), (64, 32, 4, 3), (64, 128, 4, 2), (16, 64, 2, 2)]
            shapes += [(128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 4, 3)]
        most_queries, most_keys = (max(power_of_two(x.shape[-2]), 16) for x in (self.q, self.k))
        configs = [
            Config(min(queries, most_queries), min(keys, most_keys), warps, stages)
            for queries, keys, warps, stages in shapes
        ]
        # A warp takes 16 queries at least. More warps would split the keys, and exchange their sums at every step.
        configs = [config._replace(warps=min(config.warps, config.queries // 16)) for config in configs]
        keys = self.k.shape[-2]
        fitted = [c._replace(tail=_TAIL) for c in configs if self._takes_tail(c) and 0 < keys % c.keys <= _TAIL < keys]
        first = fitted[:1] if fitted and fitted[0]._replace(tail=0) == configs[0] else []
        return list(dict.fromkeys(first + configs + fitted))

    def _takes_tail(self, config: Config) -> bool:
        return self.element.is_half and config.keys > _TAIL and self.q.shape[-1] <= self._held(self.q.shape[-1])

    def usual(self, target: Target) -> Sequence[Config]:
        config = self.untuned(target)
        return [config._replace(tail=tail) for tail in (0, _TAIL)] if self._takes_tail(config) else ()

    def _matrices(self, x: Tensor) -> Matrices:
        batch = self.out.frame.shape[:-2]
        layout = x.layout.broadcast(batch + (1, 1, *x.shape)[-2:])
        modes = layout.modes(range(len(batch))) or (Mode(1, 0),)
        down, across = (1 if stride == 1 else Aligned(stride) for stride in layout.strides[-2:])
        return Matrices(x, tuple((Size(size), Aligned(stride)) for size, stride in reversed(modes)), down, across)

    def call(self, config: Config) -> Call:
        (queries, depth), (keys, width) = self.q.shape[-2:], self.v.shape[-2:]
        step = config.depth or self._held(depth)
        arguments = {
            "q": self._matrices(self.q),
            "k": self._matrices(self.k),
            "v": self._matrices(self.v),
            "bias": self.bias and self._matrices(self.bias),
            "out": self.out,
            "scale": Real(self.op.scale * (1 if self.bias else LOG2_E.value)),
            "queries": Size(queries),
            "keys": Aligned(keys) if self.bias else Size(keys),
            "depth": Aligned(depth),
            "width": Aligned(width),
            "ZERO_IF_MASKED": self.op.zero_if_masked,
            "DEEP": depth > step,
            "CONVERT": any(x.element != self.element for x in (self.q, self.k, self.v)),
            "ELEMENT": self.element,
            "BM": config.queries,
            "BN": config.keys,
            "BD": step,
            "BE": self._held(width),
            "TAIL": config.tail,
        }
        return Call(attention, (self._programs(config),), arguments, config.warps, config.stages)

    @property
    def flops(self) -> int:
        return 2 * self.out.frame.height * self.k.shape[-2] * (self.q.shape[-1] + self.v.shape[-1])
