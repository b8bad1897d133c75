"""Placing activations and scratch space in one arena, reused by lifetime."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from weldnn.plan.plan import Buffer, Launch, Plan, aligned

_SMALL = 16 << 20
_REACH = 48
"""A buffer under `_SMALL` bytes is not reused by the next `_REACH` launches if one of them could run beside its users.

Reuse would make that launch wait. Launches on larger tensors fill the GPU alone, so there memory matters more.
"""
_MOST_RIVALS = 128
"""Packing compares the buffers that are alive together. Beyond this many, the longest-lived get bytes of their own."""


def ancestors(launches: Sequence[Launch]) -> list[int]:
    """For each launch, the set of launches that finish before it starts, as bits."""
    sets: list[int] = []
    for launch in launches:
        sets.append(_reach(launch.after, sets))
    return sets


def _reach(launches: Iterable[int], sets: Sequence[int]) -> int:
    bits = 0
    for index in launches:
        bits |= sets[index] | 1 << index
    return bits


def arena_users(plan: Plan) -> dict[int, list[int]]:
    """The launches that touch each arena buffer, with the buffers in the order of first use."""
    users = defaultdict(list)
    for index, launch in enumerate(plan.launches):
        for buffer in sorted(launch.reads | launch.writes):
            if plan.buffers[buffer].kind == "arena":
                users[buffer].append(index)
    return users


def successions(plan: Plan, users: Iterable[int] = ()) -> Iterator[tuple[int, int]]:
    """Each (earlier, later) pair of arena buffers where the later takes over some of the earlier's bytes.

    `users` is the plan's `arena_users`, if the caller has them.
    """
    starts: list[int] = [0]
    owners: list[int | None] = [None]
    for index in users or arena_users(plan):
        start = plan.buffers[index].offset
        end = start + plan.buffers[index].nbytes
        first, last = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)
        yield from ((owner, index) for owner in dict.fromkeys(owners[first:last]) if owner is not None)
        rest = owners[bisect.bisect_right(starts, end) - 1]
        inside = slice(bisect.bisect_left(starts, start), bisect.bisect_right(starts, end))
        starts[inside], owners[inside] = [start, end], [index, rest]


def allocate(plan: Plan) -> Plan:
    """Gives every buffer its offset, and adds the waits that reuse needs to those that the data needs."""
    users = arena_users(plan)
    offsets = _pack(plan.buffers, _lifetimes(plan, users))
    ends: dict[str, int] = defaultdict(int)
    for index, buffer in enumerate(plan.buffers):
        if buffer.kind not in ("arena", "constant"):
            offsets[index] = ends[buffer.kind]
            ends[buffer.kind] += aligned(buffer.nbytes)
    placed = [Buffer(b.kind, b.nbytes, offsets[i]) if offsets.get(i) else b for i, b in enumerate(plan.buffers)]
    plan = replace(plan, buffers=tuple(placed))

    waits = [set(launch.after) for launch in plan.launches]
    for earlier, later in successions(plan, users):
        for index in users[later]:
            waits[index].update(users[earlier])
    launches, sets = [], list[int]()
    for launch, wanted in zip(plan.launches, waits, strict=True):
        direct, implied = [], 0
        for index in sorted(wanted, reverse=True):
            if not implied >> index & 1:
                direct.append(index)
                implied |= sets[index] | 1 << index
        sets.append(implied)
        after = tuple(direct[::-1])
        launches.append(launch if after == launch.after else replace(launch, after=after))
    return replace(plan, launches=tuple(launches))


def _lifetimes(plan: Plan, users: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    before = ancestors(plan.launches)
    lifetimes = {}
    for buffer, launches in users.items():
        last = launches[-1]
        if plan.buffers[buffer].nbytes < _SMALL:
            needed = sum(1 << index for index in launches)
            later = range(last + 1, min(last + 1 + _REACH, len(before)))
            last = max([index for index in later if before[index] & needed != needed], default=last)
        lifetimes[buffer] = launches[0], last
    return lifetimes


def _pack(buffers: Sequence[Buffer], lifetimes: dict[int, tuple[int, int]]) -> dict[int, int]:
    """Largest first, each at the lowest offset that no buffer alive at the same time has."""
    rivals: dict[int, list[int]] = {}
    alive: list[int] = []
    apart: dict[int, None] = {}
    for buffer, (first, _) in lifetimes.items():
        alive = [other for other in alive if lifetimes[other][1] >= first]
        rivals[buffer] = list(alive)
        for other in alive:
            rivals[other].append(buffer)
        alive.append(buffer)
        if len(alive) > _MOST_RIVALS:
            alive.remove(longest := max(alive, key=lambda other: lifetimes[other][1]))
            apart[longest] = None
    offsets: dict[int, int] = {}
    for buffer in sorted(
        (index for index in lifetimes if index not in apart), key=lambda index: -buffers[index].nbytes
    ):
        offset = 0
        for start, other in sorted((offsets[other], other) for other in rivals[buffer] if other in offsets):
            if start - offset >= buffers[buffer].nbytes:
                break
            offset = max(offset, start + aligned(buffers[other].nbytes))
        offsets[buffer] = offset
    end = max((offset + aligned(buffers[buffer].nbytes) for buffer, offset in offsets.items()), default=0)
    for buffer in apart:
        offsets[buffer], end = end, end + aligned(buffers[buffer].nbytes)
    return offsets
