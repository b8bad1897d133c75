"""Which configurations of a convolution are worth timing, and which to take untimed."""

import itertools
import math
from collections.abc import Iterator

from weldnn.kernels import conv_boxes
from weldnn.kernels.call import Target, cdiv, power_of_two
from weldnn.kernels.conv_problem import ConvConfig, ConvProblem
from weldnn.kernels.tensor import size_of

MOST_CANDIDATES = 34

_TILES = [
    # rows, columns, bytes of depth, warps, stages
    (16, 32, 512, 4, 4),
    (16, 64, 256, 4, 4),
    (32, 32, 256, 4, 4),
    (64, 16, 256, 4, 5),
    (64, 32, 256, 4, 5),
    (64, 64, 256, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 64, 256, 8, 5),
    (64, 128, 256, 8, 4),
    (64, 128, 128, 4, 4),
    (128, 16, 128, 4, 3),
    (128, 32, 128, 4, 3),
    (128, 64, 128, 4, 3),
    (128, 64, 128, 8, 6),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 5),
    (256, 64, 128, 4, 3),
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
]


def _shared_bytes(problem: ConvProblem, config: ConvConfig) -> int:
    stages = config.stages + 2 * (problem.element == "fp32")  # Its operands are split in two on the way.
    return (config.rows + config.columns) * config.depth * size_of(problem.element) * stages


def _steps(problem: ConvProblem, config: ConvConfig) -> int:
    if config.box:
        return sum(operand.window.taps * cdiv(operand.channels, config.depth) for operand in problem.operands)
    return sum(cdiv(operand.depth, config.depth * config.split) for operand in problem.operands)


def _programs(problem: ConvProblem, config: ConvConfig) -> int:
    down = (
        math.prod(map(cdiv, conv_boxes.sizes(problem), config.box)) if config.box else cdiv(problem.pixels, config.rows)
    )
    return down * cdiv(problem.width, config.columns) * problem.groups * config.split


def _estimate(problem: ConvProblem, config: ConvConfig, target: Target) -> float:
    """Microseconds on an H100, roughly. It only has to rank."""
    size, programs, steps = size_of(problem.element), _programs(problem, config), _steps(problem, config)
    area = config.rows * config.columns
    passes = {"fp32": 8, "tf32": 2}.get(problem.element, 1) * (1 if config.rows >= 64 else 2)
    compute = 2 * area * config.depth * passes / 5.5e6
    load = (config.rows + config.columns) * config.depth * size / 6e4
    registers = 32 * config.warps * 64 + area * 1.3
    together = max(1, min(target.shared_memory // _shared_bytes(problem, config), int(65536 // registers)))
    each = cdiv(programs, target.processors)
    busy = each * (steps * max(compute, load, 0.05) + area * size / 4e4)
    return busy + cdiv(each, together) * (0.8 + 0.03 * steps) + (1.0 + config.split * area / 2e4) * (config.split > 1)


def _pointer_configs(problem: ConvProblem, target: Target) -> Iterator[ConvConfig]:
    size = size_of(problem.element)
    deepest = max(16, power_of_two(max(operand.depth for operand in problem.operands)))
    for rows, columns, depth_bytes, warps, stages in _TILES:
        if columns > max(32, power_of_two(problem.width)) or rows > max(64, power_of_two(problem.pixels)):
            continue
        if problem.element == "fp32" and rows * columns > 32 * warps * 64:
            continue
        for split in 1, 2, 4, 8:
            config = ConvConfig(rows, columns, min(depth_bytes // size, deepest), warps, stages, split)
            steps, programs = _steps(problem, config), _programs(problem, config)
            if split > 1 and (
                programs > 1.1 * target.processors * (1 + (rows * columns <= 4096)) or steps < 2 * len(problem.operands)
            ):
                break
            config = config._replace(stages=stages if steps > 2 else steps + 1, early=rows * columns <= 1024 * warps)
            while _shared_bytes(problem, config) > target.shared_memory and config.stages > 2:
                config = config._replace(stages=config.stages - 1)
            if _shared_bytes(problem, config) <= target.shared_memory:
                yield config


def _box(sizes: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of this many pixels that wastes least, and among those is longest along the inner axes."""
    powers = [1 << bits for bits in range(rows.bit_length())]
    boxes = (box for box in itertools.product(powers, repeat=len(sizes)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (math.prod(map(cdiv, sizes, box)), abs(box[-1] - 16), box))


def _box_configs(problem: ConvProblem, config: ConvConfig, target: Target) -> Iterator[ConvConfig]:
    if config.split > 1 or config.rows < 64 or (config.columns < 64 and len(conv_boxes.sizes(problem)) > 1):
        return
    widest = max(operand.channels for operand in problem.operands)
    boxed = config._replace(
        box=_box(conv_boxes.sizes(problem), config.rows), depth=min(config.depth, power_of_two(widest))
    )
    yield boxed
    if _programs(problem, boxed) > 2 * target.processors and len(problem.operands) == 1:
        stages = max(boxed.stages, 3)
        used = _shared_bytes(problem, boxed._replace(stages=stages)) + boxed.rows * boxed.columns * 2
        together = min(target.shared_memory // used, 2 if boxed.rows * boxed.columns <= 8192 else 1)
        if together:
            yield boxed._replace(resident=together * target.processors, stages=stages)


def untuned(problem: ConvProblem, target: Target) -> ConvConfig:
    if target.interpreted:
        depth = max(operand.depth for operand in problem.operands)
        rows, columns, depth = (min(max(power_of_two(n), 16), 512) for n in (problem.pixels, problem.width, depth))
        return ConvConfig(rows, columns, depth, 4, 1)
    return min(_pointer_configs(problem, target), key=lambda config: _estimate(problem, config, target))


def candidates(problem: ConvProblem, target: Target) -> list[ConvConfig]:
    ranked = sorted(
        set(_pointer_configs(problem, target)), key=lambda config: (_estimate(problem, config, target), config)
    )
    best = _estimate(problem, ranked[0], target)
    configs = [config for config in ranked if _estimate(problem, config, target) < 2.0 * best][:15]
    more = [
        config._replace(early=not config.early)
        for config in configs[:1]
        + [c for c in configs if (c.rows, c.columns) in ((64, 128), (128, 64), (128, 128))][:3]
    ]
    more += [c._replace(turned=True) for c in configs if c.columns == 64 and c.rows >= 128 and c.split == 1][:2]
    if target.arch >= 90 and conv_boxes.suits(problem):
        more += [boxed for config in configs for boxed in _box_configs(problem, config, target)]
    return list(dict.fromkeys([untuned(problem, target), *configs, *more]))[:MOST_CANDIDATES]
