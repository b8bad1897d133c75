"""A convolution's choice among its kernels."""

import math

from weldnn.kernels.common.call import Target
from weldnn.kernels.conv import search
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.problem import ConvConfig, WgmmaConfig
from weldnn.kernels.conv.wgmma import search as wgmma

Config = ConvConfig | WgmmaConfig

_RANKED = 7
"""How many of the estimate's best with specialised warps are timed. All the others together gain about 1%."""


def microseconds(problem: Extents, config: Config, target: Target) -> float:
    if isinstance(config, WgmmaConfig):
        return wgmma.microseconds(problem, config, target)
    return search.microseconds(problem, config, target)


def untuned(problem: Extents, target: Target) -> Config:
    return (wgmma.suits(problem, target) and wgmma.untuned(problem, target)) or search.untuned(problem, target)


def usual(problem: Extents, target: Target) -> list[Config]:
    """With specialised warps, one choice for each kernel that 32 times fewer pixels to 32 times more would take."""
    if not isinstance(untuned(problem, target), WgmmaConfig):
        return [*search.usual(problem, target)]
    found, sizes = dict[object, Config](), problem.tma_sizes
    for factor in (2 ** (step / 3) for step in sorted(range(-15, 16), key=abs)):
        plane = [math.ceil(n * factor ** (1 / len(sizes[-2:]))) for n in sizes[-2:]]
        scaled = problem._replace(tma_sizes=(*sizes[:-2], *plane), traffic=int(problem.traffic * factor))
        if config := wgmma.untuned(scaled._replace(pixels=math.prod(scaled.tma_sizes)), target):
            found.setdefault((config.blocks, config.groups, config.teams, config.columns, config.resident), config)
    return list(found.values())


def candidates(problem: Extents, target: Target) -> list[Config]:
    if not isinstance(first := untuned(problem, target), WgmmaConfig):
        return [*search.candidates(problem, target)]
    times = {config: wgmma.microseconds(problem, config, target) for config in wgmma.configs(problem, target)}
    ranked = sorted(times, key=lambda config: (times[config], config))
    # The estimate errs alike for tiles that are alike, so each shape first has its best.
    shapes = {(one.rows, one.teams, one.columns): one for one in reversed(ranked[: 4 * _RANKED])}
    varied = sorted(shapes.values(), key=times.__getitem__)
    best = list(dict.fromkeys([*ranked[:3], *varied, *ranked]))[:_RANKED]
    shallow = sum(problem.depths) * problem.element.size <= 256  # There, pointers start up faster.
    return list(dict.fromkeys([first, *best, *search.with_pointers(problem, target)[: 2 * shallow]]))
