"""Finding launches that may run together and touch the same bytes of a buffer."""

import bisect
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from weldnn.plan.plan import ALIGNMENT, Plan, Region

Access = tuple[int, Region]
"""A launch's index, and one of its regions."""

_PERIODS = 6
"""How many of a buffer's commonest strides are tried for telling its regions apart."""


def races(plan: Plan, before: Sequence[int]) -> Iterator[tuple[Access, Access]]:
    """Each (earlier, later) pair that shares a byte, one of them writing, with no wait between their launches.

    `before` has each launch's ancestors.
    """
    accesses: dict[int, list[Access]] = defaultdict(list)
    for index, launch in enumerate(plan.launches):
        for region in launch.regions:
            accesses[region.buffer].append((index, region))
    for buffer, own in accesses.items():
        if _is_written_once(own, before):
            continue
        suspects = _suspects([region for _, region in own], plan.buffers[buffer].nbytes)
        for (index, region), bits in zip(own, suspects, strict=True):
            while bits:
                position = bits.bit_length() - 1
                bits ^= 1 << position
                earlier, other = own[position]
                ordered = earlier == index or before[index] >> earlier & 1
                if not ordered and np.shares_memory(_addresses(region), _addresses(other)):
                    yield (earlier, other), (index, region)


def _is_written_once(accesses: Sequence[Access], before: Sequence[int]) -> bool:
    """Whether only the first launch writes, and all the others wait for it. Most buffers are so."""
    first = accesses[0][0]
    return all(index == first or (before[index] >> first & 1 and not region.written) for index, region in accesses)


def _suspects(regions: Sequence[Region], nbytes: int) -> list[int]:
    """For each region of one buffer, the earlier ones that it may conflict with, as bits.

    The parts of a concatenation interleave, but modulo the stride of an outer axis they lie side by side. So sorting
    tells nearly all apart, where comparing every pair would be quadratic.
    """
    suspects, written = [], 0
    for position, region in enumerate(regions):
        suspects.append((1 << position) - 1 if region.written else written)
        written |= region.written << position
    if written.bit_count() > 1:
        strides = Counter(abs(stride) for region in regions for _, stride in region.modes if stride)
        for period in nbytes, *(stride for stride, _ in strides.most_common(_PERIODS)):
            suspects = list(map(operator.and_, suspects, _meeting([_hull(region, period) for region in regions])))
    return suspects


def _hull(region: Region, period: int) -> tuple[int, int]:
    """A start and an end that hold all the region's addresses, modulo the period."""
    reaches = [(size - 1) * stride for size, stride in region.modes if stride % period]
    start = (region.offset + sum(reach for reach in reaches if reach < 0)) % period
    end = start + sum(map(abs, reaches)) + 1
    return (start, end) if end <= period else (0, period)


def _meeting(intervals: Sequence[tuple[int, int]]) -> list[int]:
    """For each interval, those that it meets, as bits."""

    def below(bounds: Sequence[int]) -> Callable[[int], int]:
        order = sorted(range(len(bounds)), key=bounds.__getitem__)
        bits = list(itertools.accumulate((1 << position for position in order), initial=0))
        return lambda limit: bits[bisect.bisect_left(order, limit, key=bounds.__getitem__)]

    started, ended = map(below, zip(*intervals, strict=True))
    return [started(end) & ~ended(start + 1) for start, end in intervals]


def _addresses(region: Region) -> SimpleNamespace:
    """What NumPy takes for an array of the region's bytes, off the null address. No memory is behind it."""
    shape, strides = zip(*region.modes, strict=True)
    data = ALIGNMENT + region.offset, True
    return SimpleNamespace(__array_interface__={"typestr": "|u1", "shape": shape, "strides": strides, "data": data})
