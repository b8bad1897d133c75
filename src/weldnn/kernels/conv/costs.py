"""The numbers in the estimates that choose untuned kernels, and whether layers are fused.

`python -m benchmarks.fit` fits them to the tuner's timings on an H100. Most are the microseconds that
the named thing takes.
"""

from collections.abc import Sequence
from types import SimpleNamespace

from weldnn.kernels.common.call import Target, cdiv

COSTS = SimpleNamespace(
    megabyte=0.37,
    cached_megabyte=0.242,
    cached_megabytes=40,
    last_wave=1.87,
    split_lines=0.0629,
    million_products=0.209,
    older_instructions=9.07,
    kilobyte_by_pointers=0.0157,
    kilobyte_by_tma=0.00666,
    narrow_loads=1,
    tma_row=0.000585,
    thousand_made=0.03,
    thousand_gathered=2.37,
    thousand_results=0.0581,
    thousand_residuals=0.0279,
    spilled=0.0113,
    wave=1.97,
    persistent_wave=1.07,
    step=0.0348,
    late_operands=0.167,
    tma=0.124,
    merging=1.74,
    thousand_merged=0.149,
    wgmma_products=0.000232,
    wgmma_shared_kilobyte=0.00441,
    wgmma_step=0.0929,
    wgmma_kilobyte=0.000367,
    wgmma_row=0.00114,
    wgmma_paired=0.889,
    wgmma_results=0.0158,
    wgmma_effort=0.00595,
    wgmma_late=0.325,
    wgmma_late_residual=0.339,
    wgmma_filter_step=0.0423,
    wgmma_first_box=0.0142,
    wgmma_exposed=0.653,
    wgmma_alone=0.00082,
    wgmma_tile=0.0354,
    wgmma_latency=0.329,
    wgmma_launch=1.18,
    wgmma_crowded=0.214,
    wgmma_merging=0.422,
    wgmma_thousand_merged=0.0359,
    stem_products=2.21,
    stem_thousand_pixels=0.363,
    stem_results=0.00937,
    stem_wave=1.13,
    stem_tile=1.41,
    stem_block=0.0199,
    chain_products=0.699,
    chain_kilobyte=0.000153,
    chain_results=0.000604,
    chain_effort=0.000194,
    chain_wave=3.39,
    chain_block=0.879,
    chain_ragged_block=0.395,
    chain_in_a_thread=0.00417,
    chain_step=0.0138,
    separable_tap=0.0585,
    separable_expanded_tap=0.0443,
    separable_few_rows=0.712,
    separable_products=1.22,
    separable_wave=2.62,
    separable_block=0.354,
    pooled_products=0.683,
    pooled_wave=1.67,
    pooled_step=0.155,
)


def in_waves(
    programs: int, together: int, busy: Sequence[float], latency: float, traffic: float, target: Target
) -> float:
    """A launch whose programs each keep some units of an SM busy for so long, and besides wait for so long.

    One program does those in turn. Several on an SM overlap, until a unit or memory is the limit.
    """
    each = cdiv(programs, target.sms)
    waves = max(1, each / together) + COSTS.last_wave * (-each % together) / together * (each > together)
    return at_memory_speed(traffic, waves * (sum(busy) + latency), *[each * time for time in busy])


def slowest(*times: float) -> float:
    """Of limits that overlap. Near a tie, the whole is slower than either."""
    return sum([time**4 for time in times]) ** 0.25


def at_memory_speed(traffic: float, *others: float) -> float:
    """A launch that moves these bytes, and has these other limits."""
    cached = 1 / (1 + (traffic / 1e6 / COSTS.cached_megabytes) ** 4)  # The share that the L2 cache holds.
    moving = traffic / 1e6 * (cached * COSTS.cached_megabyte + (1 - cached) * COSTS.megabyte)
    return slowest(moving, *others)


def in_lines(traffic: int, columns: int, width: int, size: int) -> float:
    """The traffic, and what is lost where a tile stores only part of each cache line."""
    return traffic * (1 + COSTS.split_lines * max(0, min(128, width * size) / (columns * size) - 1))
