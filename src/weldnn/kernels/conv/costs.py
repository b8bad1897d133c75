"""The numbers in the estimates that choose untuned kernels, and whether layers are fused.

`python -m benchmarks.fit` fits them to the tuner's timings on an H100. Most are the microseconds that
the named thing takes.
"""

from collections.abc import Sequence
from types import SimpleNamespace

from weldnn.kernels.common.call import Target, cdiv

COSTS = SimpleNamespace(
    launch=0.124,
    megabyte=0.414,
    cached_megabyte=0.365,
    megabyte_in_turn=0.00598,
    last_wave=1.73,
    split_lines=0.145,
    one_program=0.0056,
    million_products=0.186,
    older_instructions=10.4,
    kilobyte_by_pointers=0.0153,
    kilobyte_by_tma=0.00555,
    narrow_loads=1,
    tma_row=0.000792,
    thousand_made=0.03,
    thousand_gathered=2.37,
    thousand_results=0.0522,
    thousand_residuals=0.0294,
    spilled=0.00935,
    wave=1.79,
    persistent_wave=0.936,
    step=0.0545,
    late_operands=0.188,
    tma=0.203,
    merging=2.21,
    thousand_merged=0.0852,
    chain_products=0.505,
    chain_kilobyte=0.00175,
    chain_results=0.0103,
    chain_wave=2.44,
    chain_block=0.505,
    chain_in_a_thread=0.00403,
    chain_step=0.129,
    separable_tap=0.0689,
    separable_expanded_tap=0.0619,
    separable_few_rows=0.807,
    separable_products=0.232,
    separable_wave=0.918,
    separable_block=0.447,
    pooled_products=0.696,
    pooled_wave=1.7,
    pooled_step=0.161,
)


def in_waves(
    programs: int, together: int, busy: Sequence[float], latency: float, traffic: float, target: Target
) -> float:
    """A launch whose programs each keep some units of an SM busy for so long, and besides wait for so long.

    One program does those in turn. Several on an SM overlap, until a unit or memory is the limit.
    """
    each = cdiv(programs, target.sms)
    alone = sum(busy) + latency + traffic / 1e6 / max(programs, target.sms) * target.sms * COSTS.megabyte_in_turn
    waves = max(1, each / together) + COSTS.last_wave * (-each % together) / together * (each > together)
    time = at_memory_speed(traffic, target, waves * alone, *[each * time for time in busy])
    return time * (1 + COSTS.one_program * (together == 1 < each))


def at_memory_speed(traffic: float, target: Target, *others: float) -> float:
    """A launch that moves these bytes, and has these other limits. Near a tie, it is slower than either."""
    uncached = min(traffic / target.cache, 1)
    moving = traffic / 1e6 * (uncached * COSTS.megabyte + (1 - uncached) * COSTS.cached_megabyte)
    return COSTS.launch + sum([time**4 for time in (moving, *others)]) ** 0.25


def in_lines(traffic: int, columns: int, width: int, size: int) -> float:
    """The traffic, and what is lost where a tile stores only part of each cache line."""
    return traffic * (1 + COSTS.split_lines * max(0, min(128, width * size) / (columns * size) - 1))
