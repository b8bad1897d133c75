"""The configurations of the kernel with specialised warps that suit a convolution, and how long each should take."""

import functools
import itertools
import math
from collections.abc import Iterator

from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common.call import Target, cdiv
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.costs import COSTS, at_memory_speed, in_lines
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import WgmmaConfig
from weldnn.kernels.conv.wgmma import geometry

_WARPGROUPS = (1, 1, 1), (1, 2, 1), (1, 3, 1), (1, 1, 2), (2, 1, 2), (1, 2, 2), (1, 1, 3), (2, 1, 3), (1, 1, 4)
"""Blocks, groups and teams."""
_MOST_SUMS = {1: 128, 2: 128, 3: 96, 4: 64}
"""For a thread, by the warpgroups that compute."""
_MOST_STAGES, _MOST_SHARED_TAPS = 16, 25


def suits(problem: Extents, target: Target) -> bool:
    return target.arch == 90 and bool(problem.tma_sizes) and not target.interpreted


def _halos(problem: Extents) -> list[int]:
    """Those that each let more taps share a box."""
    window, *others = problem.windows
    counts = [math.prod(geometry.sharing(window, len(problem.tma_sizes), halo)) for halo in range(1 if others else 3)]
    return [counts.index(count) for count in sorted(set(counts)) if count <= _MOST_SHARED_TAPS]


@functools.lru_cache(maxsize=1024)
def _even(size: int, most: int) -> list[int]:
    """The sides that share an axis evenly."""
    return sorted({cdiv(size, cdiv(size, n)) for n in range(1, min(size, most) + 1)})


@functools.lru_cache(maxsize=1024)
def _box(sizes: Shape, windows: tuple[Window, ...], rows: int, halo: int) -> Shape | None:
    """The one that makes the fewest tiles, and of those loads least."""
    if len(sizes) == 1:
        return (rows,) if rows <= tma.LONGEST_SIDE else None
    *_, above, beside = margins = geometry.margins(windows[0], len(sizes), halo)
    longest = [tma.LONGEST_SIDE // max(steps) for steps in zip(*map(tma.steps_of, windows), strict=True)]
    most = [min(rows, n - margin) for n, margin in zip(longest, margins, strict=True)]
    best: tuple[int, int, Shape] | None = None
    for *outer, width in itertools.product(*map(_even, sizes[:-2], most), _even(sizes[-1], most[-1])[::-1]):
        pitch = math.prod(outer) * (width + beside)
        if (tallest := min((rows + beside) // pitch, most[-2])) > 0:
            box = (*outer, cdiv(sizes[-2], cdiv(sizes[-2], tallest)), width)
            found = math.prod(map(cdiv, sizes, box)), (box[-2] + above) * pitch, box
            best = found if not best or found[:2] < best[:2] else best
    return best and best[2]


def _steps(problem: Extents, config: WgmmaConfig) -> tuple[int, int]:
    """The most boxes that a program loads for a tile, and the taps that share each."""
    taps = len(geometry.shared_taps(problem.windows[0], config.box, config.halo))
    each = zip(problem.windows, problem.channels, strict=True)
    return sum(cdiv(window.taps // taps * cdiv(n, config.depth), config.split_k) for window, n in each), taps


def _memory(problem: Extents, config: WgmmaConfig) -> geometry.Memory:
    return geometry.memory_of(problem.windows[0], config, problem.element, problem.sums)


def _staged(problem: Extents, config: WgmmaConfig, target: Target, shared: int) -> WgmmaConfig | None:
    """With as many stages as are of use and fit in so many bytes."""
    tiles, across = geometry.tiles_of(problem.tma_sizes, problem.width, config), cdiv(problem.width, config.columns)
    slots = target.sms * config.together // (1 + config.paired)
    (steps, taps), memory = _steps(problem, config), _memory(problem, config)
    pixels, filters = memory.pitch, memory.filters
    room = shared - 1024 - (memory.size - memory.parts)
    whole = steps * cdiv(tiles, slots)
    stages = min((room - steps * taps * filters) // pixels, whole, _MOST_STAGES)
    if stages >= min(whole, 3 if taps == 1 else 2) and across <= slots and not config.paired:
        programs = slots // across * across
        config = config._replace(stages=stages, filter_stages=steps * taps, resident=True)
        if tiles <= programs or cdiv(tiles, programs) <= 1.1 * cdiv(tiles, slots):
            return config._replace(programs=programs * (tiles > programs))
    stages = min(max(room // (pixels + taps * filters), 2), whole, _MOST_STAGES)
    filter_stages = min((room - stages * pixels) // filters, _MOST_STAGES)
    if filter_stages < 3:
        return None
    return config._replace(stages=stages, filter_stages=filter_stages, resident=False, programs=slots * (tiles > slots))


def _columns(problem: Extents) -> set[int]:
    """Tiles that share the filters evenly."""
    widths = {cdiv(cdiv(problem.width, cdiv(problem.width, most)), 32) * 32 for most in (32, 64, 96, 128, 192, 256)}
    exact = cdiv(problem.width, 16) * 16
    return {min(n, exact) for n in widths | {16}}


def _depths(problem: Extents) -> set[int]:
    """The one that wastes least, and the deepest that wastes little."""
    depths = [n // problem.element.size for n in (128, 64, 32)]
    padded = [sum(cdiv(channels, depth) * depth for channels in problem.channels) for depth in depths]
    return {next(n for n, total in zip(depths, padded, strict=True) if total <= min(padded) * x) for x in (1, 1.35)}


def configs(problem: Extents, target: Target) -> Iterator[WgmmaConfig]:
    shapes = itertools.product(_WARPGROUPS, _halos(problem), _columns(problem), _depths(problem))
    for (blocks, groups, teams), halo, columns, depth in shapes:
        sums = blocks * columns // 2 * problem.sums
        box = _box(problem.tma_sizes, problem.windows, 64 * blocks * groups, halo)
        if not box or sums > _MOST_SUMS[groups * teams]:
            continue
        config = WgmmaConfig(box, halo, columns, depth, blocks, groups, teams, 1, 1)
        tiles, steps = geometry.tiles_of(problem.tma_sizes, problem.width, config), _steps(problem, config)[0]
        if tiles <= target.sms * (teams - 1) or (blocks * groups > 1 and problem.pixels <= config.rows // 2):
            continue
        forms = [config]
        if sums * groups * teams <= 64:
            forms += [config._replace(together=2)] * (tiles > target.sms and groups * teams <= 2)
        if config.may_split:
            splits = (n for n in (2, 3, 4, 6, 8) if n <= steps and n * tiles <= target.sms)
            forms += [config._replace(split_k=n) for n in splits]
        if columns % 64 == 0 and steps >= 4 and 2 * tiles > target.sms and sums >= 64:
            forms.append(config._replace(paired=True))
        for form in forms:
            halves = {form.together, 2 if tiles <= target.sms else form.together}
            staged = (_staged(problem, form, target, (target.shared_memory + 1024) // n - 1024) for n in halves)
            yield from (one for one in staged if one and _memory(problem, one).size <= target.shared_memory)


def microseconds(problem: Extents, config: WgmmaConfig, target: Target) -> float:
    """Roughly, on an H100."""
    (steps, taps), memory, size = _steps(problem, config), _memory(problem, config), problem.element.size
    tiles = geometry.tiles_of(problem.tma_sizes, problem.width, config) * (1 + config.paired) * config.split_k
    each = cdiv(tiles, min(config.programs * (1 + config.paired), target.sms) or target.sms)
    products = steps * taps * config.depth * size / 32 * config.blocks * config.groups
    pixels, filters = steps * memory.box / 1e3, steps * taps * memory.filters / 1e3
    streamed = 0 if config.resident else filters
    in_shared = (products * (64 + config.columns) * 0.032 + pixels + streamed) * COSTS.wgmma_shared_kilobyte
    waits = steps * (1 if config.resident else taps + 0.5) * COSTS.wgmma_step
    multiplying = _slowest(products * config.columns * COSTS.wgmma_products, in_shared)
    per_kilobyte = COSTS.wgmma_kilobyte + COSTS.wgmma_row * 1e3 / (config.depth * size)
    loading = (pixels + streamed * (COSTS.wgmma_paired if config.paired else 1)) * per_kilobyte
    in_flight = min(config.stages - 0.5, math.inf if config.resident else (config.filter_stages - 1) / taps)
    waiting = max(0, steps - (in_flight if each == 1 else 0)) / in_flight * COSTS.wgmma_latency / config.together
    work = COSTS.wgmma_results * problem.sums + COSTS.wgmma_effort * problem.effort
    storing = config.rows * config.columns / 1e3 * (work + COSTS.wgmma_residuals * sum(problem.residuals) / 2)
    main = _slowest(multiplying, loading, waits / config.together, waiting)
    turn = _slowest(main, storing, (main + storing + COSTS.wgmma_tile) / (config.teams * config.together))
    once = COSTS.wgmma_launch + COSTS.wgmma_tile + (filters * per_kilobyte * (each > 1) if config.resident else 0)
    if 2 * memory.size > target.shared_memory or geometry.registers_of(config, problem.sums)[1] or config.together > 1:
        once += COSTS.wgmma_crowded * min(1, 2 * tiles / target.sms) ** 4
    if config.split_k > 1:
        once += COSTS.wgmma_merging + config.split_k * config.blocks * config.columns * 0.064 * COSTS.wgmma_thousand_merged
    traffic = in_lines(problem.traffic, config.columns, problem.width, size)
    return once + at_memory_speed(traffic, (each - 1) * turn + main + storing)


def _slowest(*times: float) -> float:
    return sum([time**4 for time in times]) ** 0.25
