"""Static checks of a plan. The interpreter runs launches in order, so it would not notice a missing wait."""

from weldnn.plan.arena import ancestors, arena_users, successions
from weldnn.plan.plan import Descriptor, Plan, Pointer
from weldnn.plan.races import races


class BrokenPlan(AssertionError):
    """A fault in weldnn itself."""


def check(plan: Plan) -> None:
    for index, launch in enumerate(plan.launches):
        if max(launch.after, default=-1) >= index:
            raise BrokenPlan(f"launch {index} waits for a later one")
        if any(plan.buffers[buffer].kind in ("input", "constant") for buffer in launch.writes):
            raise BrokenPlan(f"launch {index} writes to an input or a constant")
        for argument in [x for x in launch.arguments if isinstance(x, (Pointer, Descriptor))]:
            pointer = argument.pointer if isinstance(argument, Descriptor) else argument
            if pointer.offset and not 0 <= pointer.offset < plan.buffers[pointer.buffer].nbytes:
                raise BrokenPlan(f"launch {index} points outside buffer {pointer.buffer}")

    before, users = ancestors(plan.launches), arena_users(plan)
    for buffer, launches in users.items():
        writers = sum(1 << index for index in launches if buffer in plan.launches[index].writes)
        for index in launches:
            if buffer not in plan.launches[index].writes and not before[index] & writers:
                raise BrokenPlan(f"launch {index} reads buffer {buffer} without waiting for a launch that writes it")
    for (earlier, other), (index, region) in races(plan, before):
        does, did = ("writes" if one.written else "reads" for one in (region, other))
        what = f"launch {index} {does} bytes of buffer {region.buffer}"
        raise BrokenPlan(f"{what} without waiting for launch {earlier}, which {did} them")
    for earlier, later in successions(plan, users):
        needed = sum(1 << index for index in users[earlier])
        for index in users[later]:
            if before[index] & needed != needed:
                raise BrokenPlan(f"launch {index} uses buffer {later} while buffer {earlier} may still hold its bytes")
