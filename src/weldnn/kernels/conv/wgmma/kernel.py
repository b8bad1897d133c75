"""The kernel. `call.py` describes its arguments.

One thread has TMA bring pixels into a ring of stages, and another filters. That one waits for no other launch, and if
all the filters fit it brings them once. Teams of warpgroups take the program's tiles in turn, so one stores while the
next multiplies. Their results go from registers to memory, with no barrier.
"""

import triton
import triton.language as tl
from triton.experimental import gluon

from weldnn.kernels.common import hopper
from weldnn.kernels.common.access import fetch, finish
from weldnn.kernels.common.intrinsics import BACKWARDS, prefetch, release, wait
from weldnn.kernels.common.window import shifts

PRODUCERS = tl.constexpr(40)
"""The registers that a thread keeps if it only starts copies."""
ONE = tl.constexpr(1 << 30)
"""Of a `Divisor`'s reciprocal. Quotients are exact while the dividend times the divisor is less."""


@triton.jit
def _divided(n: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and the remainder. Dividing would add a tenth to a small launch."""
    quotient = (tl.cast(n, tl.uint32).to(tl.uint64) * tl.cast(divisor.reciprocal, tl.uint32) // ONE).to(tl.int32)
    return quotient, (n - quotient * divisor.number).to(tl.int32)


@triton.jit
def _place(ring: tl.tuple, count: tl.tensor) -> tl.tuple:
    """The stage and the parity of its phase after so many were taken."""
    laps, stage = _divided(count, ring.stages)
    return stage, laps & 1


@triton.jit
def _moved(ring: tl.tuple, place: tl.tuple, by: tl.tuple) -> tl.tuple:
    stage = place[0] + by[0]
    wraps = stage >= ring.stages.number
    return tl.where(wraps, stage - ring.stages.number, stage).to(tl.int32), place[1] ^ by[1] ^ wraps.to(tl.int32)


@triton.jit
def _share(source: tl.tuple, tiling: tl.tuple) -> tl.tuple:
    """This program's first step, and the one after its last. A step is a block of channels of one box."""
    steps, part = source.boxes * source.blocks.number, _divided(tl.program_id(1), tiling.split_k)[1]
    return _divided(part * steps, tiling.split_k)[0], _divided((part + 1) * steps, tiling.split_k)[0]


@triton.jit
def _steps(sources: tl.tuple, tiling: tl.tuple) -> tl.tensor:
    steps = 0
    for i in tl.static_range(len(sources)):
        share = _share(sources[i], tiling)
        steps += share[1] - share[0]
    return steps


@triton.jit
def _step(source: tl.tuple, tiling: tl.tuple, step: tl.tensor) -> tl.tuple:
    """Its box's place in the window, and its first channel."""
    box, block = _divided(step, source.blocks) if source.boxes > 1 else (step * 0, step)
    return shifts(box & 0x7FFFFFFF, source.axes), block * tiling.depth


@triton.jit
def _locate(schedule: tl.tensor, tiling: tl.tuple, index: tl.tensor) -> tl.tuple:
    """A tile's corner, and its first filter."""
    rest, column = _divided(tl.where((schedule & BACKWARDS) != 0, tiling.tiles - 1 - index, index), tiling.across)
    rest = rest * tiling.pair + tl.program_id(0) % tiling.pair
    corner: tl.tuple = ()
    for i in tl.static_range(len(tiling.sides) - 1, 0, -1):
        rest, along = _divided(rest, tiling.sides[i].tiles)
        corner = (along * tiling.sides[i].box,) + corner
    return (rest * tiling.sides[0].box,) + corner, column * tiling.columns


@triton.jit
def _bring_pixels(
    schedule: tl.tensor, sources: tl.tuple, tiling: tl.tuple, ring: tl.tuple, memory: tl.tensor, mine: tl.tuple
) -> None:
    place = memory * 0, memory * 0 + 1
    for index in range(mine[0], tiling.tiles, mine[1]):
        corner = _locate(schedule, tiling, index)[0]
        for i in tl.static_range(len(sources)):
            share = _share(sources[i], tiling)
            for step in range(share[0], share[1]):
                taps, channel = _step(sources[i], tiling, step)
                at: tl.tuple = ()
                for j in tl.static_range(len(taps)):
                    first = corner[j] * sources[i].axes[j].step - sources[i].axes[j].pad
                    at = at + (first + taps[j] * sources[i].axes[j].dilation,)
                full, to = memory + ring.barriers + 16 * place[0], memory + place[0] * ring.pitch
                hopper.wait_for(full + 8, place[1])
                hopper.expect(full, ring.size)
                if index == mine[0] and step == share[0]:
                    wait(schedule)
                hopper.copy(to, sources[i].x, at + (channel,), full, 1)
                place = _moved(ring, place, (1, 0))
    release(schedule)


@triton.jit
def _bring_filters(
    schedule: tl.tensor, sources: tl.tuple, tiling: tl.tuple, ring: tl.tuple, memory: tl.tensor, mine: tl.tuple
) -> None:
    """A pair of programs each bring half of them, for both."""
    place, half = (memory * 0, memory * 0 + 1), tl.program_id(0) % tiling.pair
    full = memory + ring.barriers
    if tiling.resident:
        hopper.expect(full, _steps(sources, tiling) * (len(tiling.taps) * ring.size))
    for index in range(mine[0], mine[0] + 1 if tiling.resident else tiling.tiles, mine[1]):
        n = _locate(schedule, tiling, index)[1] + half * (tiling.columns // 2)
        for i in tl.static_range(len(sources)):
            share = _share(sources[i], tiling)
            for step in range(share[0], share[1]):
                taps, channel = _step(sources[i], tiling, step)
                for j in tl.static_range(len(taps)):
                    channel += taps[j] * sources[i].axes[j].pitch * sources[i].channels
                for j in tl.static_range(len(tiling.taps)):
                    if not tiling.resident:
                        full = memory + ring.barriers + 16 * place[0]
                        hopper.wait_for(full + 8, place[1])
                        hopper.expect(full, ring.size)
                    # Past the last channel the input reads as zeros, so it does no harm to run into the next tap.
                    k = channel + tiling.taps[j] * sources[i].channels
                    corner = (n // (4 * tiling.run), 0, 0, 0, k) if tiling.run > 2 else (n, k)
                    to = memory + ring.start + place[0] * ring.size + half * (ring.size // 2)
                    hopper.copy(to, sources[i].w, corner, full, tiling.pair)
                    place = _moved(ring, place, (1, 0))
    if tiling.pair > 1:  # The other's warps arrive at this one's barriers to the end.
        for _ in range(ring.stages.number):
            hopper.wait_for(memory + ring.barriers + 16 * place[0] + 8, place[1])
            place = _moved(ring, place, (1, 0))


@triton.jit
def _multiply(
    sources: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    memory: tl.tensor,
    rows: tl.tensor,
    places: tl.tuple,
    ELEMENT: tl.constexpr,
) -> tl.tuple:
    """Starts a tile's products. A stage is freed one product late, so that the tensor cores never wait.

    Gives the new places in both rings, and the barriers of the stages that are still in use.
    """
    pixel, filter = places
    used_pixels, used_filters = memory * 0, memory * 0
    for i in tl.static_range(len(sources)):
        share = _share(sources[i], tiling)
        for _ in range(share[0], share[1]):
            full, a = memory + layout.pixels.barriers + 16 * pixel[0], rows + pixel[0] * layout.pixels.pitch
            hopper.wait_for(full, pixel[1])
            for j in tl.static_range(len(tiling.taps)):
                if not tiling.resident:
                    hopper.wait_for(memory + layout.filters.barriers + 16 * filter[0], filter[1])
                hopper.multiply(
                    i * (tiling.sums - 1) * tiling.blocks * tiling.columns // 2,
                    a + tiling.offsets[j],
                    memory + layout.filters.start + filter[0] * layout.filters.size,
                    (tiling.blocks, tiling.columns, layout.row),
                    j == 0 or not tiling.resident,
                    ELEMENT,
                )
                if j == len(tiling.taps) - 1 or not tiling.resident:
                    hopper.wait_for_products(1)
                    if j == 0 or tiling.resident:
                        hopper.arrive(used_pixels, 1, used_pixels != 0)
                if tiling.resident:
                    filter = filter[0] + 1, filter[1]
                else:
                    hopper.arrive(used_filters, tiling.pair, used_filters != 0)
                    used_filters = (memory + layout.filters.barriers + 16 * filter[0] + 8).to(tl.int32)
                    filter = _moved(layout.filters, filter, (1, 0))
            used_pixels, pixel = (full + 8).to(tl.int32), _moved(layout.pixels, pixel, (1, 0))
    return pixel, filter, used_pixels, used_filters


@triton.jit
def _pixels(tiling: tl.tuple, corner: tl.tuple, warp: tl.tensor) -> tl.tuple:
    """Those of a warp's rows, and their mask."""
    row = hopper.places(16 * tiling.blocks, 0, tiling.run, 4)
    row = (warp // 4 * tiling.blocks + row // 16) * 64 + warp % 4 * 16 + row % 16
    m, rows = row * 0, row >= 0
    for i in tl.static_range(len(corner) - 1, -1, -1):
        row, within = _divided(row, tiling.sides[i].held) if i > 0 else (row, row)
        m += (corner[i] + within) * tiling.sides[i].pitch
        rows &= within < tl.minimum(tiling.sides[i].size - corner[i], tiling.sides[i].box)
    return m, rows


@triton.jit
def _first_operands(out: tl.tuple, tiling: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor) -> tl.tuple:
    operands: tl.tuple = ()
    for j in tl.static_range(tiling.ahead):
        operands = operands + (fetch(out, m, c + 4 * tiling.run * j, rows, c + 4 * tiling.run * j < tiling.width),)
    return operands


@triton.jit
def _store(
    out: tl.tuple,
    tiling: tl.tuple,
    operands: tl.tuple,
    m: tl.tensor,
    c: tl.tensor,
    rows: tl.tensor,
    ELEMENT: tl.constexpr,
) -> None:
    """A run at a time. `operands` has those of the first few, and the others' are fetched as far ahead."""
    RUNS: tl.constexpr = tiling.columns // (4 * tiling.run)
    EACH: tl.constexpr = tiling.blocks * tiling.columns // 2
    for j in tl.static_range(RUNS):
        values: tl.tuple = ()
        for first in tl.static_range(2 * tiling.run * j, tiling.sums * EACH, EACH):
            values = values + (hopper.sums_of(first, tiling.blocks, tiling.columns, tiling.run, ELEMENT),)
        here = c + 4 * tiling.run * j
        finish(out, values, operands[j], m, here, rows, here < tiling.width)
        if j + tiling.ahead < RUNS:
            later = here + 4 * tiling.run * tiling.ahead
            operands = operands + (fetch(out, m, later, rows, later < tiling.width),)


@triton.jit
def _compute(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    memory: tl.tensor,
    mine: tl.tuple,
    ELEMENT: tl.constexpr,
) -> None:
    """Of split sums, each warp's go to one program of the cluster, which adds them up in order and stores them."""
    SUMS: tl.constexpr = tiling.sums * tiling.blocks * tiling.columns // 2
    team, warp = (hopper.warp() & 15) // (4 * tiling.groups), (hopper.warp() & 15) % (4 * tiling.groups)
    slot, owner = _divided(warp, tiling.split_k)
    merged, parts = (
        memory + layout.merged + 16 * warp,
        memory + layout.parts + slot * tiling.split_k.number * (SUMS * 128),
    )
    rows_start = memory + warp // 4 * (64 * tiling.blocks * layout.row)
    steps, turn = _steps(sources, tiling), (team == 0).to(tl.int32)
    pixel, filter = _place(layout.pixels, team * steps), _place(layout.filters, team * steps * len(tiling.taps))
    others = (tiling.teams - 1) * steps
    others = _place(layout.pixels, others), _place(layout.filters, others * len(tiling.taps))
    if tiling.steady:
        first = _locate(schedule, tiling, mine[0])[1] + hopper.places(4 * tiling.run, 1, tiling.run, 4)
        anywhere = hopper.places(16 * tiling.blocks, 0, tiling.run, 4)
        steady = _first_operands(out, tiling, anywhere, first, anywhere >= 0)
    for index in range(mine[0] + team * mine[1], tiling.tiles, tiling.teams * mine[1]):
        corner, n = _locate(schedule, tiling, index)
        m, rows = _pixels(tiling, corner, warp)
        c, rows = n + hopper.places(4 * tiling.run, 1, tiling.run, 4), rows & (owner == tl.program_id(1))
        hopper.clear_sums(SUMS)
        if tiling.split_k.number > 1 and hopper.elected() != 0:
            hopper.expect(merged, tiling.split_k.number * (SUMS * 128))
        wait(schedule)
        operands = steady if tiling.steady else _first_operands(out, tiling, m, c, rows)
        if tiling.resident:
            filter = memory * 0, memory * 0
            hopper.wait_for(memory + layout.filters.barriers, 0)
        if tiling.teams > 1:
            hopper.wait_for(memory + layout.turns + 16 * team, turn)
        pixel, filter, used_pixels, used_filters = _multiply(
            sources, tiling, layout, memory, rows_start, (pixel, filter), ELEMENT
        )
        if tiling.teams > 1:
            hopper.arrive(memory + layout.turns + 16 * ((team + 1) % tiling.teams), 1, 1)
            pixel, filter = _moved(layout.pixels, pixel, others[0]), _moved(layout.filters, filter, others[1])
            turn ^= 1
        hopper.settle()
        hopper.arrive(used_pixels, 1, used_pixels != 0)
        if not tiling.resident:
            hopper.arrive(used_filters, tiling.pair, used_filters != 0)
        if tiling.split_k.number > 1:
            hopper.send_sums(SUMS, parts + tl.program_id(1) * (SUMS * 128), merged, owner)
        if hopper.opaque(owner) == tl.program_id(1):
            if tiling.split_k.number > 1:
                hopper.wait_for(merged, 0)
                hopper.clear_sums(SUMS)
                for part in range(tiling.split_k.number):
                    hopper.add_sums(SUMS, parts + part * (SUMS * 128), ELEMENT)
            _store(out, tiling, operands, m, c, rows, ELEMENT)


@gluon.jit
def conv_wgmma(
    schedule: tl.tensor,
    sources: tl.tuple,
    out: tl.tuple,
    tiling: tl.tuple,
    layout: tl.tuple,
    REGISTERS: tl.constexpr,
    TRADED: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> None:
    """A thread starts with `REGISTERS`. If `TRADED` is not 0, those that compute then have so many."""
    WARPS: tl.constexpr = 4 * tiling.groups
    memory = hopper.claim(REGISTERS, tiling.sums * tiling.blocks * tiling.columns // 2)
    mine = tl.program_id(0) // tiling.pair, tl.num_programs(0) // tiling.pair
    if hopper.warp() == 0:
        hopper.prepare(memory + layout.pixels.barriers, layout.pixels.stages.number, 1, WARPS)
        hopper.prepare(memory + layout.turns, tiling.teams, WARPS, WARPS)
    if hopper.warp() == 1:
        stages = 1 if tiling.resident else layout.filters.stages.number
        hopper.prepare(memory + layout.filters.barriers, stages, 1, WARPS * tiling.pair)
        hopper.prepare(memory + layout.merged, WARPS, 1, 1)
    if hopper.warp() == 2:
        for i in tl.static_range(len(sources)):
            hopper.fetch_map(sources[i].x)
            hopper.fetch_map(sources[i].w)
    hopper.meet(tiling.pair * tiling.split_k.number > 1)

    if hopper.warp() < WARPS * tiling.teams:
        if TRADED:
            hopper.trade_registers(TRADED, True)
        _compute(schedule, sources, out, tiling, layout, memory, mine, ELEMENT)
    else:
        if TRADED:
            hopper.trade_registers(PRODUCERS, False)
        role = hopper.warp() - WARPS * tiling.teams
        if role == 0:
            if not tiling.resident:
                for i in tl.static_range(len(sources)):
                    prefetch(schedule, sources[i].weights, sources[i].kilobytes)
            if hopper.elected() != 0:
                _bring_pixels(schedule, sources, tiling, layout.pixels, memory, mine)
        elif role == 1 and hopper.elected() != 0:
            if not tiling.constant:
                wait(schedule)
            _bring_filters(schedule, sources, tiling, layout.filters, memory, mine)
