"""A concrete graph to a plan. Nothing here needs a GPU."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from weldnn.compiler import fusion
from weldnn.compiler.assemble import Assembly, Choice
from weldnn.compiler.lowering import Lowered, Lowering
from weldnn.compiler.pipelining import pipeline_normalizations
from weldnn.compiler.rules import takes_epilogue
from weldnn.errors import ModelError
from weldnn.graph.core import Graph
from weldnn.graph.elements import element_of
from weldnn.graph.options import Options
from weldnn.graph.types import Unsupported
from weldnn.kernels.common.call import Target
from weldnn.kernels.common.tensor import Packing, tensors_in
from weldnn.passes import for_kernels
from weldnn.plan.kernel import Kernel
from weldnn.plan.plan import Launch, Plan, Schedule

RELEASE_AS_SUITS = Schedule.RELEASE_EARLY | Schedule.RELEASE_LATE
DEFAULT_SCHEDULE = Schedule.OVERLAP | RELEASE_AS_SUITS | Schedule.PREFETCH | Schedule.BACKWARDS | Schedule.KEEP_SHARED
_SHORT, _TINY = 8 << 20, 2 << 20
"""The traffic up to which a launch gains more by overlapping than by the L1 cache, and gains by starting up early."""


@dataclass(frozen=True)
class Planned:
    plan: Plan
    packings: dict[str, Packing]
    """The contents of the plan's constants, by key."""


def lower(
    graph: Graph, options: Options, target: Target, observe: Callable[[str, Graph], None] | None = None
) -> Lowered:
    _check_ports(graph)
    try:
        lowered = Lowering(for_kernels(graph, options, takes_epilogue, observe), target).run()
    except Unsupported as reason:
        raise ModelError(f"the model's inputs or outputs cannot be used: {reason}") from None
    apart = pipeline_normalizations(lowered.work, target)
    work, fusions = fusion.untuned(apart, target)
    return replace(lowered, work=work, apart=apart, fusions=fusions)


def _check_ports(graph: Graph) -> None:
    failures = []
    for kind, ports in ("input", graph.inputs), ("output", graph.outputs):
        for name, value in ports.items():
            try:
                element_of(value.dtype)
            except Unsupported as reason:
                failures.append(f"{kind} {name!r}: {reason}")
    if failures:
        raise ModelError("\n".join(failures))


def untuned(lowered: Lowered, target: Target) -> list[Choice]:
    return [Choice(work.task.untuned(target)) for work in lowered.work]


def at_other_sizes(lowered: Lowered, target: Target) -> Iterator[Kernel]:
    """The kernels that the same model is likely to need, untuned, for other input sizes."""
    works = [*lowered.apart, *(one.work for one in lowered.fusions)]
    for work in works:
        for config in work.task.usual(target):
            yield Assembly().add(work, Choice(config)).kernel
    for work in works:  # The caller's tensors have channels first, so their alignment follows a plane's size.
        planes = {math.prod(x.shape[2:]) for x in tensors_in(work.task) if x.storage.kind in ("input", "output")}
        for plane, other in itertools.product(planes - {0, 1}, (1, 2, 4, 8, 16)):
            yield Assembly().add(work, Choice(work.task.untuned(target), planes=(plane, other))).kernel


def assemble(lowered: Lowered, choices: Sequence[Choice]) -> Planned:
    assembly = Assembly()
    for work, choice in zip(lowered.work, choices, strict=True):
        assembly.add(work, choice)
    return Planned(scheduled(assembly.finish(lowered.inputs, lowered.outputs), DEFAULT_SCHEDULE), assembly.packings)


def scheduled(plan: Plan, schedule: int) -> Plan:
    """The plan with these flags on the launches that they suit.

    With `BACKWARDS`, each goes against its latest producer. Launches with specialised warps, which size their shared
    memory, load their weights while they wait. So with both releases, only those are released early, and tiny launches
    among them. `KEEP_SHARED` is for them and for short launches among them.
    """
    launches: list[Launch] = []
    backwards, keep, early, late = map(int, (Schedule.BACKWARDS, Schedule.KEEP_SHARED, *RELEASE_AS_SUITS))
    mixed = any(launch.shared for launch in plan.launches)
    schedule = int(schedule) & ~(0 if mixed else keep)
    others = (launch for launch in plan.launches if not (launch.shared or (mixed and launch.traffic <= _TINY)))
    before_others = {earlier for launch in others for earlier in launch.after}
    for index, launch in enumerate(plan.launches):
        turn = launch.after and not launches[launch.after[-1]].schedule & backwards
        flags = schedule & ~(0 if turn else backwards) & ~(keep if launch.traffic > _SHORT and not launch.shared else 0)
        if flags & early and flags & late:
            flags &= ~(early if index in before_others else late)
        launches.append(launch if launch.schedule == flags else replace(launch, schedule=flags))
    return replace(plan, launches=tuple(launches))
