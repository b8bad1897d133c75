"""A convolution and the 1x1 convolutions after it, as in a bottleneck. A program takes its pixels through them all.

The *head* is any convolution whose filters fit one tile. The *body* is 1x1, and goes through its filters a block at a
time. The *tail* is 1x1 too, and adds up those blocks as they come. The head, the tail or both may be absent:
the body alone loads its pixels once, and its residuals ahead.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl

from weldnn.graph.types import Shape
from weldnn.kernels.common.access import store
from weldnn.kernels.common.call import Call, Size, Target, cdiv
from weldnn.kernels.common.intrinsics import dot, no_sums, prefetch, program, release, wait
from weldnn.kernels.common.tensor import traffic_of
from weldnn.kernels.conv.costs import COSTS, in_lines
from weldnn.kernels.conv.dense import (
    Columns,
    Filters,
    FusedConfig,
    Layers,
    all_columns,
    columns_of,
    filters_of,
    handed_on,
    load_filters,
    side,
)
from weldnn.kernels.conv.problem import ConvProblem
from weldnn.kernels.conv.sources import Source, accumulate, locate, source_of

_HEAD_DEPTH = 128
"""The bytes of a pixel that the head takes in a step."""


class Head(NamedTuple):
    source: Source
    columns: Columns
    depth: int


class Term(NamedTuple):
    """One of the body's products."""

    source: Source
    filters: Filters
    loaded: bool
    """Whether its pixels come from memory, and not from the head."""


class Tail(NamedTuple):
    filters: Filters
    columns: Columns


@triton.jit
def chain(
    schedule: tl.tensor,
    head: tl.tuple,
    head_out: tl.tuple,
    terms: tl.tuple,
    columns: tl.tuple,
    out: tl.tuple,
    tail: tl.tuple,
    tail_out: tl.tuple,
    pixels: int,
    blocks: int,
    BM: tl.constexpr,
    STAGES: tl.constexpr,
    APART: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """Each program along the grid's second axis takes `blocks` of the body's, and works out the head for itself."""
    index = program(schedule)
    m = (index * BM + tl.arange(0, BM))[:, None]
    rows, within = m < pixels, tl.minimum(m, pixels - 1)
    for i in tl.static_range(len(terms)):
        prefetch(schedule, terms[i].filters.w, terms[i].filters.kilobytes)
    if tail is not None:
        prefetch(schedule, tail.filters.w, tail.filters.kilobytes)
    if head is not None:
        prefetch(schedule, head.source.w, head.source.kilobytes)
    wait(schedule)

    if head is not None:
        n = tl.arange(0, head.columns.block)[None, :]
        total = accumulate(
            no_sums(BM, head.columns.block, ELEMENT),
            head.source,
            None,
            locate(head.source, within),
            index * 0,
            tl.minimum(n, head.columns.number - 1),
            None,
            head.depth,
            False,
            ELEMENT,
        )
        first = handed_on(head_out, (total,), m, n, rows, rows & (tl.program_id(1) == 0), head.columns)
    tiles: tl.tuple = ()
    for i in tl.static_range(len(terms)):
        if terms[i].loaded:
            k = tl.arange(0, terms[i].filters.depth)[None, :]
            pointers = terms[i].source.x + locate(terms[i].source, within)[0] + k
            tiles = tiles + (tl.load(pointers, k < terms[i].filters.channels, 0.0),)
        else:
            tiles = tiles + (first,)

    if tail is not None:
        last = no_sums(BM, tail.columns.block, ELEMENT)
    for block in tl.range(blocks, num_stages=STAGES):
        start = (block if tail is not None else tl.program_id(1) * blocks + block) * columns.block
        c = start + tl.arange(0, columns.block)[None, :]
        values: tl.tuple = ()
        for i in tl.static_range(len(terms)):
            if i == 0 or APART:
                sums = no_sums(BM, columns.block, ELEMENT)
            sums = dot(tiles[i], load_filters(terms[i].filters, 0, c), sums, ELEMENT)
            if i == len(terms) - 1 or APART:
                values = values + (sums,)
        if tail is None:
            store(out, values, m, c, rows, c < columns.width)
        else:
            filters = load_filters(tail.filters, start, tl.arange(0, tail.columns.block)[None, :])
            last = dot(handed_on(out, values, m, c, rows, rows, columns), filters, last, ELEMENT)
    release(schedule)
    if tail is not None:
        across = tl.arange(0, tail.columns.block)[None, :]
        store(tail_out, (last,), m, across, rows, across < tail.columns.width)


@dataclass(frozen=True)
class Chain(Layers):
    head: ConvProblem | None
    body: ConvProblem
    tail: ConvProblem | None
    from_head: int = -1
    """Which of the body's operands the head makes."""

    @cached_property
    def _depths(self) -> list[int]:
        return [
            side(self.head.width if self.head and index == self.from_head else operand.channels, self.body.element)
            for index, operand in enumerate(self.body.operands)
        ]

    @cached_property
    def _sides(self) -> tuple[int, int, int, int]:
        """The head's columns, the body's depth, the bytes of residuals for each result, and the tail's columns."""
        head, tail = (side(end.width, end.element) if end else 0 for end in (self.head, self.tail))
        return head, sum(self._depths), sum(self.body.out.residuals), tail

    def traffic(self, config: FusedConfig) -> float:
        return in_lines(self._bytes, config.columns, self.body.width, self.body.element.size)

    @cached_property
    def _bytes(self) -> int:
        loaded = (operand.x for index, operand in enumerate(self.body.operands) if index != self.from_head)
        return traffic_of((self.head, *loaded, self.body.out, self.tail and self.tail.out))

    def together(self, config: FusedConfig, target: Target) -> int:
        (head, depth, residuals, tail), size, threads = self._sides, self.body.element.size, 32 * config.warps
        rows, columns = config.rows, config.columns
        sums = rows * (columns * (self.body.out.values + 0.75) + tail + depth * size / 4) / threads
        registers = 40 + max(sums, 1.5 * rows * head / threads)
        stage = columns * (depth + tail) * size * config.stages + columns * rows * residuals * (config.stages - 1)
        shared = stage + rows * (depth - head + columns) * size
        shared = max(shared, bool(head) * max(config.stages, 3) * (rows + head) * _HEAD_DEPTH)
        return int(min(target.shared_memory / shared, 65536 / (registers * threads))) if registers < 256 else 0

    def tiles(self, target: Target) -> Iterator[FusedConfig]:
        width, widest = self.body.width, side(self.body.width, self.body.element)
        for (rows, warps), columns, stages in itertools.product(
            ((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3, 4)
        ):
            config, blocks = FusedConfig(rows, min(columns, widest), warps, stages), cdiv(width, min(columns, widest))
            wanted = 0 if self.tail else target.sms * (1 if self.head else self.together(config, target))
            spread = cdiv(blocks, max(1, wanted // cdiv(self.body.pixels, rows)))
            if self.head or self.tail or spread > 2:
                yield config._replace(spread=spread)

    def grid(self, config: FusedConfig) -> Shape:
        return cdiv(self.body.pixels, config.rows), cdiv(cdiv(self.body.width, config.columns), config.spread)

    def times(self, config: FusedConfig) -> tuple[Sequence[float], float]:
        (head, depth, residuals, tail), size = self._sides, self.body.element.size
        deep, columns = self.head.operands[0].depth if self.head else 0, config.spread * config.columns
        weights = (deep * head + columns * (depth + tail)) * size
        results = config.rows * (head + columns * (self.body.out.values + bool(residuals)) + tail)
        effort = config.rows * (columns * self.body.out.effort + head * (self.head.out.effort if self.head else 0))
        busy = (
            config.rows * weights / 2e6 * COSTS.chain_products,
            results / 1e3 * COSTS.chain_results + effort / 1e3 * COSTS.chain_effort,
            (weights + config.rows * deep * size) / 1e3 * COSTS.chain_kilobyte,
        )
        is_ragged = depth != sum(x.channels for x in self.body.operands)
        steps = config.spread * COSTS.chain_block / (config.stages - 1)
        steps += cdiv(deep * size, _HEAD_DEPTH) * COSTS.chain_step / max(config.stages - 1, 2)
        steps += is_ragged * config.spread * (64 / config.rows) ** 2 * COSTS.chain_ragged_block
        return busy, COSTS.chain_wave + steps + results / (32 * config.warps) * COSTS.chain_in_a_thread

    def call(self, config: FusedConfig) -> Call:
        head, body, tail, element = self.head, self.body, self.tail, self.body.element
        terms = []
        for index, (operand, depth) in enumerate(zip(body.operands, self._depths, strict=True)):
            source = source_of(operand, depth, in_memory=index != self.from_head)
            terms.append(Term(source, filters_of(operand, depth), index != self.from_head))
        step = min(_HEAD_DEPTH // element.size, side(head.operands[0].depth, element)) if head else 0
        arguments = {
            "head": head and Head(source_of(head.operands[0], step), all_columns(head), step),
            "head_out": head and head.out,
            "terms": tuple(terms),
            "columns": columns_of(body.filters, body.width, config.columns),
            "out": body.out,
            "tail": tail and Tail(filters_of(tail.operands[0], config.columns), all_columns(tail)),
            "tail_out": tail and tail.out,
            "pixels": Size(body.pixels),
            "blocks": Size(config.spread),
            "BM": config.rows,
            "STAGES": config.stages,
            "APART": body.apart,
            "ELEMENT": element,
        }
        return Call(chain, self.grid(config), arguments, config.warps, max(config.stages, 3))

    @property
    def flops(self) -> int:
        return sum(problem.flops for problem in (self.head, self.body, self.tail) if problem)
