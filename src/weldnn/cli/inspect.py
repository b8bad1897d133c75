"""`weldnn inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from weldnn import formats
from weldnn.cli import display, dump, options
from weldnn.errors import DeviceError
from weldnn.formats.source import Source
from weldnn.graph.core import Graph
from weldnn.graph.options import Options
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import TensorSpec
from weldnn.net import signature
from weldnn.net.loading import read_graph
from weldnn.plan.plan import Plan
from weldnn.stages.flow import Flow
from weldnn.stages.tracing import first_state, trace


def inspect(
    model: options.Model,
    weights: options.Weights = None,
    as_json: options.Json = False,
    precision: options.Precision = "fp32",
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dump", metavar="DIR", help="Write the graph after each pass, the buffers and the kernels here."
        ),
    ] = None,
) -> None:
    """Show a model's inputs and outputs, its fused launches and its memory. Needs no GPU and no weights."""
    from weldnn.compiler import planner  # Late, so that the other commands start without Triton.

    given = options.parse_shapes(shape)
    if weights is None and formats.kind_of(Source.open(model)) in formats.WEIGHTS_OF:
        weights = "random"
    graph = read_graph(model, weights)
    settings = Options(precision).keeping(graph, keep_fp32 or [])
    graph = graph.select(tensor) if tensor else graph
    stages = dump.Stages(folder)
    stages.add("as read", graph)
    concrete = _concrete(graph, given)
    stages.add("specialize", concrete)
    gpu, target = _target()
    lowered = planner.lower(concrete, settings, target, stages.add)
    choices = planner.untuned(lowered, target)
    plan = planner.assemble(lowered, choices).plan
    if folder:
        dump.write_plan(folder, plan, [choice.config for choice in choices])
    report = {"model": str(model), "gpu": gpu, "arch": target.arch, "precision": precision, **_report(plan)}
    if as_json:
        print(json.dumps(report))
    else:
        _show(report, graph, plan)


def _concrete(graph: Graph, given: options.GivenShapes | None) -> Graph:
    wanted = options.full_shapes(graph.specs, given)
    graph, shapes = signature.admit_shapes(graph, wanted)
    if shapes != wanted:
        display.note("the model is fixed at batch 1, so this plan runs once for each picture")
    try:
        return specialize(graph, shapes)
    except DataDependentShape:
        flow = Flow(graph)
        first, stage = trace(flow, first_state(flow, shapes))
        if stage.then:
            display.note("the model runs in stages, which depend on the input's values; this is the first")
        return first


def _target() -> tuple[str | None, Any]:
    """The first GPU's name and properties, or else no name and an H100's."""
    from weldnn.kernels.common.call import Target
    from weldnn.runtime.gpu import Gpu

    try:
        gpu = Gpu.get(0)
    except DeviceError:
        return None, Target()
    return gpu.name, Target(gpu.arch, gpu.sms, gpu.shared_memory, gpu.cache)


def _report(plan: Plan) -> dict[str, Any]:
    return {
        **{
            role: {port.name: {"dtype": str(port.dtype), "shape": port.shape} for port in ports}
            for role, ports in (("inputs", plan.inputs), ("outputs", plan.outputs))
        },
        "launches": [
            {
                "operation": launch.label,
                "layers": launch.names,
                "kernel": launch.kernel.name,
                "grid": launch.grid,
                "flops": launch.flops,
                "bytes": launch.traffic,
            }
            for launch in plan.launches
        ],
        "kernels": len(plan.kernels),
        "memory": {
            "weights": plan.block_bytes("constant"),
            "arena": plan.block_bytes("arena") + plan.block_bytes("counter"),
            "inputs": plan.block_bytes("input"),
            "outputs": plan.block_bytes("output"),
        },
    }


def _show(report: dict[str, Any], graph: Graph, plan: Plan) -> None:
    display.table(
        {"#": ">", "Operation": "<", "Layers": "<", "Kernel": "<", "MFLOP": ">", "Traffic": ">"},
        (
            [
                str(index),
                launch.label,
                display.layers(launch.names),
                launch.kernel.name,
                f"{launch.flops / 1e6:,.1f}" if launch.flops else "",
                display.size(launch.traffic),
            ]
            for index, launch in enumerate(plan.launches)
        ),
    )
    rows = [("Model", report["model"])]
    for port in plan.inputs:
        planned, stated = TensorSpec(port.name, port.dtype, port.shape), graph.specs[port.name]
        rows.append(("Input", str(planned) + ("" if stated.shape == port.shape else f" (the model has {stated})")))
    rows += [("Output", str(TensorSpec(port.name, port.dtype, port.shape))) for port in plan.outputs]
    gpu = report["gpu"] or "an H100, as no GPU is usable here"
    flops, memory = sum(launch.flops for launch in plan.launches), report["memory"]
    parts = ", ".join(f"{name} {display.size(nbytes)}" for name, nbytes in memory.items())
    rows += [
        ("Planned for", f"{gpu} (sm_{report['arch']}), {report['precision']}, untuned"),
        ("Launches", f"{len(plan.launches)}, of {report['kernels']} kernels, doing {flops / 1e9:,.2f} GFLOP"),
        ("Memory", f"{display.size(sum(memory.values()))}: {parts}"),
    ]
    print()
    display.facts(rows)
