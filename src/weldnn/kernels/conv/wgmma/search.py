"""The configurations of the kernel with specialised warps that suit a convolution, and how long each should take."""

import functools
import itertools
import math
from collections.abc import Iterator

from weldnn.graph.types import Shape
from weldnn.graph.window import Window
from weldnn.kernels.common.call import Target, cdiv
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.costs import COSTS, at_memory_speed, in_lines, slowest
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import WgmmaConfig
from weldnn.kernels.conv.wgmma import geometry
from weldnn.kernels.conv.wgmma.kernel import ONE

_Shape = tuple[int, int, int, int]
"""Blocks, groups, teams, and the most columns."""

_WARPGROUPS = (1, 1, 1), (1, 2, 1), (1, 3, 1), (1, 1, 2), (2, 1, 2), (1, 1, 3), (2, 1, 3)
_COLUMNS = 16, 32, 64, 96, 128, 192, 256
_UNTUNED = (
    ((1, 1, 1, 16), 0, 0.001),
    ((1, 1, 1, 32), 0, 0.6),
    ((1, 1, 1, 96), 0.05, 2),
    ((1, 2, 1, 64), 0.2, 2.1),
    ((1, 2, 1, 128), 1.2, 4.2),
    ((1, 3, 1, 128), 2, 6.2),
    ((1, 3, 1, 192), 2.5, 30),
    ((1, 1, 3, 96), 0.25, math.inf),
    ((2, 1, 2, 128), 1, math.inf),
)
"""Each with the least and most results that it is weighed for, in tiles of 64 by 64 for each SM."""
_MOST_SUMS = {1: 128, 2: 128, 3: 96}
"""For a thread, by the warpgroups that compute."""
_LONG_PRODUCTS, _LONG_TRAFFIC = 32e6, 16e6
"""From so many products of a program, each times its bytes, or bytes of a launch, that takes 5 microseconds."""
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
    taps = math.prod(geometry.sharing(problem.windows[0], len(config.box), config.halo)) if config.halo else 1
    each = zip(problem.depths, problem.channels, strict=True)
    return sum([cdiv(depth // n // taps * cdiv(n, config.depth), config.split_k) for depth, n in each]), taps


def _memory(problem: Extents, config: WgmmaConfig) -> geometry.Memory:
    return geometry.memory_of(problem.windows[0], config, problem.element, problem.sums)


def _staged(problem: Extents, config: WgmmaConfig, target: Target, shared: int) -> WgmmaConfig | None:
    """With as many stages as are of use and fit in so many bytes."""
    tiles, across = geometry.tiles_of(problem.tma_sizes, problem.width, config), cdiv(problem.width, config.columns)
    slots, (steps, taps) = target.sms * config.together // (1 + config.paired), _steps(problem, config)
    memory, whole = _memory(problem, config), steps * cdiv(tiles, slots)
    room = shared - 1024 - (memory.size - memory.parts)
    stages, programs = (
        min((room - steps * taps * memory.filters) // memory.pitch, whole, _MOST_STAGES),
        slots // across * across,
    )
    spreads = tiles <= programs or (programs and cdiv(tiles, programs) <= 1.1 * cdiv(tiles, slots))
    if stages >= min(whole, 3 if taps == 1 else 2) and spreads and not config.paired:
        config = config._replace(
            stages=stages, filter_stages=steps * taps, resident=True, programs=programs * (tiles > programs)
        )
    else:
        stages = min(max(room // (memory.pitch + taps * memory.filters), 2), whole, _MOST_STAGES)
        filter_stages = min((room - stages * memory.pitch) // memory.filters, _MOST_STAGES)
        config = config._replace(stages=stages, filter_stages=filter_stages, programs=slots * (tiles > slots))
    return config if (config.resident or config.filter_stages > 2) and _memory(problem, config).size <= shared else None


def _columns(problem: Extents, most: int) -> int:
    """Of tiles that share the filters evenly."""
    even = cdiv(cdiv(problem.width, cdiv(problem.width, most)), 32) * 32
    return min(even, most, cdiv(problem.width, 16) * 16)


def _depths(problem: Extents) -> list[int]:
    """The deepest that wastes little, and the one that wastes least."""
    depths = [n // problem.element.size for n in (128, 64, 32)]
    padded = [sum([cdiv(channels, depth) * depth for channels in problem.channels]) for depth in depths]
    return [next(n for n, total in zip(depths, padded, strict=True) if total <= min(padded) * x) for x in (1.35, 1)]


def _divides_exactly(problem: Extents, config: WgmmaConfig, tiles: int, steps: int) -> bool:
    """Whether the kernel's counts stay within what its reciprocals can divide."""
    divisors = cdiv(problem.width, config.columns), *map(cdiv, problem.tma_sizes[1:], config.box[1:])
    along = cdiv(problem.tma_sizes[0], config.box[0]) if len(config.box) > 2 else 1
    return max(2 * tiles * max(along, *divisors), 64 * steps * max(steps, _MOST_SHARED_TAPS**2)) < ONE.value


def _forms(
    problem: Extents, target: Target, shape: _Shape, halo: int, depth: int, tuned: bool
) -> Iterator[WgmmaConfig]:
    """The ways to spread a shape of tile over the GPU."""
    blocks, groups, teams, columns = *shape[:3], _columns(problem, shape[3])
    sums, rows = blocks * columns // 2 * problem.sums, 64 * blocks * groups
    if sums > _MOST_SUMS[groups * teams] or (rows > 64 and 2 * problem.pixels <= rows):
        return
    if not (box := _box(problem.tma_sizes, problem.windows, rows, halo)):
        return
    config = WgmmaConfig(box, halo, columns, depth, blocks, groups, teams, 1, 1)
    tiles, steps = geometry.tiles_of(problem.tma_sizes, problem.width, config), _steps(problem, config)[0]
    if (teams > 1 and tiles <= target.sms) or not _divides_exactly(problem, config, tiles, steps):
        return
    forms = [config]
    if config.may_split:
        splits = [n for n in (2, 3, 4, 6, 8) if n * (1 if tuned else 2) <= steps and n * tiles <= target.sms]
        forms += [config._replace(split_k=n) for n in splits[0 if tuned else -2 :]]
    if tuned and sums <= 64 and groups * teams == 1 and tiles > target.sms:
        forms.append(config._replace(together=2))
    if tuned and columns % 64 == 0 and steps >= 4 and 2 * tiles > target.sms and sums >= 64:
        forms.append(config._replace(paired=True))
    for form in forms:
        # A short launch gains by starting beside the one before, in half the memory. A long one would double up.
        work = rows * columns * sum(problem.depths) * problem.element.size * cdiv(tiles, target.sms) / form.split_k
        if form.together > 1:
            shares = [form.together]
        elif work > _LONG_PRODUCTS or problem.traffic > _LONG_TRAFFIC:
            shares, form = [1], form._replace(claimed=target.shared_memory // 2 + 1024)
        else:
            shares = [2, 1]
        for share in shares:
            if staged := _staged(problem, form, target, (target.shared_memory + 1024) // share - 1024):
                yield staged
                if staged.resident and staged.stages >= min(steps, 4):
                    break


def configs(problem: Extents, target: Target) -> Iterator[WgmmaConfig]:
    shapes = [
        (*groups, most) for groups in _WARPGROUPS for most in {_columns(problem, n): n for n in _COLUMNS}.values()
    ]
    for shape, halo, depth in itertools.product(shapes, _halos(problem), set(_depths(problem))):
        yield from _forms(problem, target, shape, halo, depth, tuned=True)


@functools.lru_cache(maxsize=1024)
def untuned(problem: Extents, target: Target) -> WgmmaConfig | None:
    """Few kernels serve all sizes, since a box and its stages are passed at launch."""
    halo, depth = _halos(problem)[:2][-1], _depths(problem)[0]
    waves = problem.pixels * problem.width / (4096 * target.sms)
    shapes = (shape for shape, least, most in _UNTUNED if least <= waves <= most)
    forms = (form for shape in shapes for form in _forms(problem, target, shape, halo, depth, tuned=False))
    return min(forms, key=lambda config: microseconds(problem, config, target), default=None)


def _per_kilobyte(problem: Extents, config: WgmmaConfig) -> float:
    return COSTS.wgmma_kilobyte + COSTS.wgmma_row * 1e3 / (config.depth * problem.element.size)


def _multiplying(problem: Extents, config: WgmmaConfig, memory: geometry.Memory, alone: bool) -> float:
    """A tile's main loop. One that is `alone` has its first stages loaded all at once."""
    steps, taps = _steps(problem, config)
    products = steps * taps * config.depth * problem.element.size / 32 * config.blocks * config.groups
    pixels, filters = steps * memory.box / 1e3, steps * taps * memory.filters / 1e3 * (not config.resident)
    in_shared = (products * (64 + config.columns) * 0.032 + pixels + filters) * COSTS.wgmma_shared_kilobyte
    loading = (pixels + filters * (COSTS.wgmma_paired if config.paired else 1)) * _per_kilobyte(problem, config)
    in_flight = min(config.stages - 0.5, math.inf if config.resident else (config.filter_stages - 1) / taps)
    waiting = max(0, steps - in_flight * alone) / in_flight * COSTS.wgmma_latency / config.together
    stepping = steps * (COSTS.wgmma_step + taps * (not config.resident) * COSTS.wgmma_filter_step) / config.together
    return slowest(products * config.columns * COSTS.wgmma_products, in_shared, loading, waiting, stepping)


def _storing(problem: Extents, config: WgmmaConfig) -> tuple[float, float]:
    """How long a tile's epilogue keeps the SM busy, and how long it takes."""
    results, size = config.rows * config.columns / 1e3, problem.element.size
    busy = results * (COSTS.wgmma_results * problem.sums + COSTS.wgmma_effort * problem.effort)
    ahead = geometry.ahead(config, problem.sums, problem.by_column, problem.residuals, 16 // size)
    late = max(0, config.columns * size / (64 * ahead) - 1)
    late *= COSTS.wgmma_late + COSTS.wgmma_late_residual * len(problem.residuals)
    return busy, max(busy, COSTS.wgmma_tile + late + (busy + results * COSTS.wgmma_alone) / config.groups)


def microseconds(problem: Extents, config: WgmmaConfig, target: Target) -> float:
    """Roughly, on an H100."""
    memory, pair = _memory(problem, config), 1 + config.paired
    tiles = geometry.tiles_of(problem.tma_sizes, problem.width, config) * pair * config.split_k
    usable = target.sms - (config.split_k > 2) * (config.split_k - 1) * target.sms // 40  # Clusters leave SMs over.
    each = cdiv(tiles, min(config.programs * pair, usable) or usable)
    main, (busy, storing) = _multiplying(problem, config, memory, each == 1), _storing(problem, config)
    turn = slowest(main, busy, (main + storing) / (config.teams * config.together))

    # Where it cannot start beside the launch before, its filters are not loaded ahead.
    is_large = 2 * max(memory.size, config.claimed) > target.shared_memory
    crowding = min(1, 2 * tiles / target.sms) ** 4 * (is_large or config.together * config.groups * config.teams > 2)
    filters = config.resident * config.filter_stages * memory.filters / 1e3 * _per_kilobyte(problem, config)
    once = COSTS.wgmma_launch + COSTS.wgmma_first_box * memory.box / 1e3
    once += crowding * (COSTS.wgmma_crowded + filters * COSTS.wgmma_exposed)
    if config.split_k > 1:
        once += COSTS.wgmma_merging + config.split_k * config.columns * 0.064 * COSTS.wgmma_thousand_merged
    traffic = in_lines(problem.traffic, config.columns, problem.width, problem.element.size)
    return once + at_memory_speed(traffic, (each - 1) * turn + main + storing)
