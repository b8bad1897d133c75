"""Which configurations of a convolution are worth timing, and which to take untimed."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from weldnn.graph.elements import FP32, Element
from weldnn.kernels.common.call import Target, cdiv, power_of_two
from weldnn.kernels.conv import tma
from weldnn.kernels.conv.costs import COSTS, in_lines, in_waves
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import ConvConfig

_Tile = tuple[int, int, int, int, int]
"""Rows, columns, bytes of depth, warps and stages."""

_UNTUNED_TILES: list[_Tile] = [(64, 32, 256, 4, 4), (64, 64, 128, 4, 4), (128, 128, 128, 4, 3)]
"""Few, so that a new input size finds its kernels compiled."""

_TILES: list[_Tile] = [
    *_UNTUNED_TILES,
    (16, 32, 512, 4, 4),
    (16, 64, 256, 4, 4),
    (32, 32, 256, 4, 4),
    (64, 16, 256, 4, 5),
    (64, 64, 256, 4, 4),
    (64, 128, 128, 4, 4),
    (128, 16, 128, 4, 3),
    (128, 32, 128, 4, 3),
    (128, 64, 128, 4, 3),
    (128, 64, 128, 8, 5),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
    (256, 64, 128, 4, 3),
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
]

_TMA_TILES: list[_Tile] = [
    *(tile for tile in _TILES if tile[0] >= 64),
    (16, 64, 512, 4, 4),
    (32, 64, 256, 4, 4),
    (32, 64, 512, 4, 4),
    (64, 16, 512, 4, 4),
    (64, 32, 512, 4, 4),
    (64, 64, 128, 4, 7),
    (64, 64, 256, 4, 6),
    (64, 64, 512, 4, 3),
    (64, 128, 128, 8, 6),
    (64, 128, 256, 8, 4),
    (128, 64, 128, 4, 6),
    (128, 64, 256, 4, 4),
    (128, 128, 128, 4, 5),
    (128, 128, 256, 8, 3),
    (48, 64, 512, 4, 3),
    (96, 64, 256, 4, 4),
    (96, 128, 256, 8, 4),
    (48, 64, 256, 4, 4),
    (80, 64, 256, 4, 4),
    (80, 128, 128, 4, 4),
    (96, 64, 128, 4, 4),
    (96, 128, 128, 4, 4),
    (96, 128, 128, 8, 5),
    (96, 256, 128, 8, 4),
    (160, 64, 128, 4, 4),
    (160, 128, 128, 4, 3),
    (160, 128, 128, 8, 5),
    (160, 256, 128, 8, 4),
    (192, 64, 128, 4, 3),
    (192, 128, 128, 8, 5),
    (320, 64, 128, 4, 4),
    (320, 128, 128, 8, 4),
]

_FMA_TILES: list[_Tile] = [(32, 32, 32, 4, 2), (64, 32, 32, 4, 2), (64, 64, 32, 4, 2), (128, 64, 32, 8, 2)]
"""Without tensor cores, tuned or not."""

_REGISTERS = 200
"""Of a thread's 255, the most that `_registers` may count for an untuned tile. The rest go to what it leaves out."""

RANKED = 12
"""How many of the estimate's best are timed. On the benchmark's layers, all the others together gain under 1%."""


def _shared_bytes(element: Element, config: ConvConfig) -> int:
    stages = config.stages + 2 * (element is FP32)  # Its operands are split in two on the way.
    return (config.rows + config.columns) * config.depth * element.size * stages


def _steps(problem: Extents, config: ConvConfig) -> int:
    steps = 0
    for depth, channels in zip(problem.depths, problem.channels, strict=True):
        whole = depth // channels * cdiv(channels, config.depth) if config.box else cdiv(depth, config.depth)
        steps += cdiv(whole, config.split_k)
    return steps


def _programs(problem: Extents, config: ConvConfig) -> int:
    down = math.prod(map(cdiv, problem.tma_sizes, config.box)) if config.box else cdiv(problem.pixels, config.rows)
    return down * cdiv(problem.width, config.columns) * problem.groups * config.split_k


def _held(problem: Extents, config: ConvConfig) -> float:
    """A thread's registers, where the tensor cores read their operands from shared memory."""
    each = problem.sums + sum(problem.residuals) / 4 * (1 if config.early else 0.5)
    return (40 if config.box else 64) + config.rows * config.columns / (32 * config.warps) * each


def _together(problem: Extents, config: ConvConfig, target: Target) -> int:
    """How many programs fit on one SM."""
    registers = 32 * config.warps * min(_held(problem, config), 255)
    fitting = min(target.shared_memory // _shared_bytes(problem.element, config), int(65536 // registers))
    return config.persistent // target.sms or max(1, fitting)


def _registers(problem: Extents, config: ConvConfig) -> float:
    """What a thread holds during the main loop, where the tensor cores take their operands from registers."""
    size, threads = problem.element.size, 32 * config.warps
    sums = problem.sums * config.rows * config.columns / threads
    side = math.sqrt(32 * sums)  # Of a warp's part of the tile.
    fragments = 2 * side * config.depth * size / (4 * 32)
    copied = min(math.gcd(channels * size, 16) for channels in problem.channels)
    addresses = 3 * (config.rows + config.columns) * config.depth * size / (copied * threads)
    early = sum(sums * residual / 4 for residual in problem.residuals) if config.early else 0
    return (sums + fragments) * (2 if problem.element is FP32 else 1) + addresses + early


def _within_registers(problem: Extents, config: ConvConfig) -> ConvConfig | None:
    """The tile, or a leaner form of it, that should not spill."""
    sums = (32 if problem.scatters else 64) // problem.sums
    config = config._replace(warps=max(config.warps, config.rows * config.columns // (32 * sums)))
    if config.warps > 8:
        return None
    depths = (n for n in (config.depth, config.depth // 2, config.depth // 4) if n >= problem.element.least_depth)
    forms = (config._replace(depth=depth, early=early) for depth in depths for early in (config.early, False))
    return next((form for form in forms if _registers(problem, form) <= _REGISTERS), None)


def microseconds(problem: Extents, config: ConvConfig, target: Target) -> float:
    """Roughly, on an H100."""
    rows, area, size = config.rows, config.rows * config.columns, problem.element.size
    if config.box:  # A narrow part is bound by reading the filters again from shared memory.
        rows = sum(max(part.pixels, 32 + part.pixels // 2) for part in tma.parts_of(config.box))
    passes = (8 if problem.element is FP32 else size / 2) if target.tensor_cores else 40
    passes *= COSTS.older_instructions if config.rows < 64 and target.tensor_cores and not config.box else 1
    compute = rows * config.columns * config.depth * passes * COSTS.million_products / 1e6
    kilobytes = (config.rows + config.columns) * config.depth * size / 1e3
    if config.box:
        load = kilobytes * COSTS.kilobyte_by_tma + (config.rows + config.columns) * COSTS.tma_row
    else:
        copies = 16 / math.gcd(problem.channels[0] * size, 16)
        load = kilobytes * COSTS.kilobyte_by_pointers * (1 + (copies - 1) * COSTS.narrow_loads)
    if problem.made:  # A window's pixels are then loaded one number at a time.
        made = COSTS.thousand_made if problem.windows[0].taps == 1 else COSTS.thousand_gathered
        compute += config.rows * config.depth * made / 1e3
    steps, results = _steps(problem, config), area * problem.sums
    storing = results * COSTS.thousand_results + area * len(problem.residuals) * COSTS.thousand_residuals
    storing *= 1 + COSTS.spilled * max(0, _held(problem, config) - 224)
    busy = steps * math.hypot(compute, load), storing / 1e3
    latency = (COSTS.persistent_wave if config.persistent else COSTS.wave) + steps * COSTS.step / (config.stages - 1)
    latency += COSTS.late_operands * (not config.early) * (1 + 2 * len(problem.residuals))
    programs, together = _programs(problem, config), _together(problem, config, target)
    merging = COSTS.merging + config.split_k * area * COSTS.thousand_merged / 1e3 if config.split_k > 1 else 0
    traffic = in_lines(problem.traffic, config.columns, problem.width, size)
    return in_waves(programs, together, busy, latency, traffic, target) + merging + COSTS.tma * bool(config.box)


def _fitted(problem: Extents, target: Target, tiles: Sequence[_Tile], deepest: int) -> list[ConvConfig]:
    """The tiles cut down to the problem and the GPU. A step takes no more than `deepest`."""
    tallest = max(64, power_of_two(problem.pixels))
    fitting = _cut(problem.element, problem.width, max(problem.depths), deepest, target.shared_memory, *tiles)
    fitting = [c for c in fitting if c.rows * c.columns <= 2048 * c.warps] if problem.sums > 1 else fitting
    return [config for config in fitting if config.rows <= tallest]


@functools.lru_cache(maxsize=1024)
def _cut(element: Element, width: int, whole: int, deepest: int, shared: int, *tiles: _Tile) -> list[ConvConfig]:
    configs = []
    for rows, columns, depth_bytes, warps, stages in tiles:
        if element is FP32 and rows * columns > 32 * warps * 64:  # It needs two accumulators.
            warps *= 2
        if warps > 8:
            continue
        columns = min(columns, max(16, power_of_two(width)))
        depth = max(element.least_depth, min(depth_bytes // element.size, power_of_two(deepest)))
        early = rows * columns <= 2048 * warps or (whole <= 256 and rows * columns <= 4096 * warps)
        config = ConvConfig(rows, columns, depth, warps, min(stages, cdiv(whole, depth) + 1), early=early)
        while _shared_bytes(element, config) > shared and config.stages > 2:
            config = config._replace(stages=config.stages - 1)
        if _shared_bytes(element, config) <= shared:
            configs.append(config)
    return configs


def _splits(problem: Extents, config: ConvConfig, target: Target) -> list[ConvConfig]:
    if (room := target.sms // _programs(problem, config)) < 2 or problem.sums > 1:
        return []
    room = min(room, _steps(problem, config) // 2, 16)
    return [config._replace(split_k=split_k) for split_k in {room, room // 2, room // 4} if split_k > 1]


def _pointer_configs(
    problem: Extents, target: Target, tiles: Sequence[_Tile], lean: bool = False
) -> Iterator[ConvConfig]:
    tiles = tiles if target.tensor_cores else _FMA_TILES
    for tile in _fitted(problem, target, tiles, max(problem.depths)):
        if config := _within_registers(problem, tile) if lean else tile:
            yield config
            yield from _splits(problem, config, target)


@functools.lru_cache(maxsize=1024)
def _box(sizes: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of this many pixels that wastes least, and among those is nearest to 16 along the inner axis."""
    power = rows & -rows
    powers = [1 << bits for bits in range(power.bit_length())]
    outer = (box for box in itertools.product(powers, repeat=len(sizes) - 1) if math.prod(box) <= power)
    even = ((*box, power // math.prod(box)) for box in outer)
    boxes = ((*box[:i], box[i] * rows // power, *box[i + 1 :]) for box in even for i in range(len(sizes)))
    return min(boxes, key=lambda box: (math.prod(map(cdiv, sizes, box)), abs(box[-1] - 16), box))


def _tma_configs(problem: Extents, target: Target) -> Iterator[ConvConfig]:
    if target.arch < 90 or not problem.tma_sizes:
        return
    sizes = problem.tma_sizes
    for tile in _fitted(problem, target, _TMA_TILES, max(problem.channels)):
        even = tile.rows == power_of_two(tile.rows)
        # The first operand of a product has 64 rows at least, and cannot be a box of several axes.
        config = tile._replace(box=_box(sizes, tile.rows), swap_ab=len(sizes) > 1 or tile.rows < 64 or not even)
        if (config.swap_ab and config.columns < 64) or not tma.fits(problem.windows, config.box):
            continue
        yield config
        if even:
            yield from _splits(problem, config, target)


def _persistent_configs(problem: Extents, config: ConvConfig, target: Target) -> Iterator[ConvConfig]:
    # In a loop over tiles, the assembler makes the two products of an uneven box wait for each other.
    if config.split_k > 1 or config.rows != power_of_two(config.rows):
        return
    if len(problem.windows) > 1 or _programs(problem, config) <= 2 * target.sms:
        return
    # A residual that is loaded early is held once for each stage, and spills.
    looped = config._replace(stages=max(config.stages, 3), early=config.early and not problem.residuals)
    area, shared = config.rows * config.columns, _shared_bytes(problem.element, looped)
    if together := min(target.shared_memory // (shared + 2 * area), 1 + (area <= 8192)):
        yield looped._replace(persistent=together * target.sms)
    if together < 2 <= target.shared_memory // (shared + area) and looped.warps == 4:
        yield looped._replace(persistent=2 * target.sms, early=False)  # One stores while the other multiplies.


def _overlaps(problem: Extents) -> bool:
    window = problem.windows[0]
    return window.taps > math.prod(window.strides) and problem.channels[0] <= 64


def _untuned_configs(problem: Extents, target: Target) -> list[ConvConfig]:
    # The tiles are sized for sm_90, whose tensor cores read their operands from shared memory.
    configs = list(_pointer_configs(problem, target, _UNTUNED_TILES, lean=target.arch != 90))
    if target.arch == 90 and _overlaps(problem) and problem.channels[0] <= 32:
        configs = [config._replace(cached=True) for config in configs]
    return configs


def _for_one_step(problem: Extents, target: Target) -> list[ConvConfig]:
    """A small product that is done in one step, such as a gate's, ends sooner with the older instructions."""
    plain = problem.element.is_half and problem.groups == problem.windows[0].taps == 1 and not problem.made
    suits = target.arch == 90 and plain and sum(problem.depths) <= 64
    return _fitted(problem, target, [(16, 64, 256, 4, 4)], max(problem.depths)) if suits else []


@functools.lru_cache(maxsize=1024)
def untuned(problem: Extents, target: Target) -> ConvConfig:
    if target.interpreted:
        depth = max(problem.depths)
        rows, columns, depth = (min(max(power_of_two(n), 16), 512) for n in (problem.pixels, problem.width, depth))
        return ConvConfig(rows, columns, max(depth, problem.element.least_depth), 4, 1)
    for config in _for_one_step(problem, target):
        if _programs(problem, config) <= 4 * target.sms:
            return config
    return min(_untuned_configs(problem, target), key=lambda config: (microseconds(problem, config, target), config))


def usual(problem: Extents, target: Target) -> list[ConvConfig]:
    """One kernel serves every number of splits. Only small tiles of deep layers are split."""
    whole = [config for config in _untuned_configs(problem, target) if config.split_k == 1]
    split = [c._replace(split_k=2) for c in whole if c.rows * c.columns <= 4096 and _steps(problem, c) >= 16]
    return whole + split + _for_one_step(problem, target)


def _ranked(problem: Extents, target: Target, configs: Iterable[ConvConfig]) -> list[ConvConfig]:
    return sorted(set(configs), key=lambda config: (microseconds(problem, config, target), config))


def with_pointers(problem: Extents, target: Target) -> list[ConvConfig]:
    return _ranked(problem, target, _pointer_configs(problem, target, _TILES))


def candidates(problem: Extents, target: Target) -> list[ConvConfig]:
    pointers, boxes = with_pointers(problem, target), list(_tma_configs(problem, target))
    boxes += [looped for config in boxes for looped in _persistent_configs(problem, config, target)]
    best = _ranked(problem, target, pointers + boxes)[:RANKED]
    variants = [config._replace(early=not config.early) for config in [c for c in best if not c.persistent][:2]]
    variants += [c._replace(swap_ab=True) for c in pointers[:4] if (c.rows, c.columns, c.split_k) == (128, 64, 1)][:1]
    if _overlaps(problem):
        plain = [config for config in pointers if config.split_k == 1][:4]
        variants += [config._replace(cached=True) for config in plain]
        variants += [c._replace(cached=True, depth=32, stages=3) for c in plain[:3] if c.depth > 32]
    return list(dict.fromkeys([untuned(problem, target), *best, *pointers[:2], *variants]))
