"""What `weldnn bench` and the benchmarks look at inside a network. It is not public."""

from collections.abc import Mapping
from typing import Any

from weldnn.devices.cpu import CpuProgram
from weldnn.graph.types import Array, Shape
from weldnn.net.network import Net


def program_for(net: Net, feeds: Mapping[str, Array]) -> Any:
    """Off the CPU it has a `plan`, and on a GPU `gpu_seconds`. No other thread may use the network meanwhile."""
    with net._turns.running:
        return net._programs.find(feeds).program


def programs_run(net: Net, feeds: Mapping[str, Array]) -> list[tuple[Any, dict[str, Array]]]:
    """Each program that a run goes through, with its inputs."""
    found = []

    def run(program: Any, given: dict[str, Array]) -> dict[str, Array]:
        found.append((program, given))
        return program.run(given)

    with net._turns.running:
        net._programs.run(feeds, run)
    return found


def planned_shapes(net: Net) -> list[Mapping[str, Shape]]:
    return [shapes for shapes, _, _ in net._programs.prepared()]


def steps(program: Any, feeds: dict[str, Array]) -> list[dict[str, Any]]:
    """The CPU has no plan: its steps are single operators, whose work is not counted."""
    work: list[tuple[str, int | None, int | None]]
    if isinstance(program, CpuProgram):
        work = [(str(node.op), None, None) for node in program.graph.nodes]
    else:
        work = [(launch.label, launch.flops, launch.traffic) for launch in program.plan.launches]
    return [
        {"operation": label, "layers": names, "seconds": seconds, "flops": flops, "bytes": traffic}
        for (label, flops, traffic), (names, seconds) in zip(work, program.profile(feeds), strict=True)
    ]
