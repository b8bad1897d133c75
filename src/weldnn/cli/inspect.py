"""`weldnn inspect`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from weldnn import formats
from weldnn.cli import calibrating, display, dump, options
from weldnn.cli import picture_options as pictures
from weldnn.errors import DeviceError, InputError
from weldnn.graph.core import Graph
from weldnn.graph.custom import HostLayer
from weldnn.graph.options import Options
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import RUN, TensorSpec
from weldnn.net import signature
from weldnn.plan.plan import BufferKind, Plan
from weldnn.stages.flow import Flow
from weldnn.stages.questions import Onward
from weldnn.stages.tracing import first_state, trace


def inspect(
    context: typer.Context,
    model: options.Model,
    weights: options.Weights = None,
    as_json: options.Json = False,
    precision: options.Precision = None,
    shape: options.Shapes = None,
    tensor: options.Tensors = None,
    keep_fp32: options.KeepFp32 = None,
    calibrate: options.Calibrate = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dump", metavar="DIR", help="Write the graph after each pass, the buffers and the kernels here."
        ),
    ] = None,
    size: pictures.Size = None,
    fit: pictures.Fit = None,
    mean: pictures.Mean = None,
    std: pictures.Std = None,
    bgr: pictures.Bgr = None,
    fill: pictures.Fill = None,
    crop: pictures.Crop = None,
    antialias: pictures.Antialias = None,
    cubic: pictures.Cubic = None,
) -> None:
    """Show a model's inputs and outputs, its fused launches and its memory. Needs no GPU and no weights."""
    from weldnn.compiler import planner  # Late, so that the other commands start without Triton.

    given = options.parse_shapes(shape)
    if weights is None and formats.kind_of(formats.open_model(model)) in formats.WEIGHTS_OF:
        if calibrate:
            raise InputError("--calibrate needs the model's --weights")
        weights = "random"
    gpu, target = _target()
    graph, settings = calibrating.settled(context.params | {"weights": weights}, "cuda" if gpu else "cpu", given)
    stages = dump.Stages(folder)
    stages.add("as read", graph)
    concrete, parts = _concrete(graph, given)
    stages.add("specialize", concrete)
    plans, launches = list[Plan](), list[dict[str, Any]]()
    for part in parts:
        if on_host := [node for node in part.nodes if isinstance(node.op, HostLayer)]:
            launches += [_launch(str(node.op), node.names) for node in on_host]
            continue
        lowered = planner.lower(part, settings, target, stages.add)
        choices = planner.untuned(lowered, target)
        plans.append(plan := planner.assemble(lowered, choices).plan)
        launches += [_launch(x.label, x.names, x.kernel.name, x.grid, x.flops, x.traffic) for x in plan.launches]
        if folder and len(plans) == 1:
            dump.write_plan(folder, plan, [choice.config for choice in choices])
    report = {"model": str(model), "gpu": gpu, "arch": target.arch, "precision": settings.precision}
    report |= _report(concrete, plans, launches)
    if settings.scales:
        report |= _eight_bits(parts, settings)
    if as_json:
        print(json.dumps(report))
    else:
        _show(report, graph)


def _concrete(graph: Graph, given: options.GivenShapes | None) -> tuple[Graph, list[Graph]]:
    """As much of the model as the shapes decide, and its parts before, on and after the host."""
    wanted = options.full_shapes(graph.specs, given)
    graph, shapes = signature.admit_shapes(graph, wanted)
    if shapes != wanted:
        display.note("the model is fixed at batch 1, so this plan runs once for each picture")
    whole = None
    with contextlib.suppress(DataDependentShape):
        whole = specialize(graph, shapes)
        if not any(isinstance(node.op, HostLayer) for node in whole.nodes):
            return whole, [whole]
    flow = Flow(graph)
    parts = [trace(flow, first_state(flow, shapes))]
    while (then := parts[-1][1].then) and isinstance(then[1], Onward):
        parts.append(trace(flow, then[0]))
    if then:
        display.note("the model runs in stages, which depend on the input's values; this is the first")
    return whole or parts[0][0], [part for part, _ in parts if part.outputs]


def _target() -> tuple[str | None, Any]:
    """The first GPU's name and properties, or else no name and an H100's."""
    from weldnn.kernels.common.call import Target
    from weldnn.runtime.gpu import Gpu

    try:
        gpu = Gpu.get(0)
    except DeviceError:
        return None, Target()
    return gpu.name, Target(gpu.arch, gpu.sms, gpu.shared_memory, gpu.cache)


def _launch(
    operation: str, layers: Any, kernel: str | None = None, grid: Any = None, flops: int = 0, traffic: int = 0
) -> dict[str, Any]:
    """A step on the host has no kernel."""
    return {"operation": operation, "layers": layers, "kernel": kernel, "grid": grid, "flops": flops, "bytes": traffic}


def _eight_bits(parts: list[Graph], settings: Options) -> dict[str, Any]:
    from weldnn.passes import simplify
    from weldnn.passes.calibrated import float_products

    found = [float_products(simplify(part), settings) for part in parts]
    others = [{"layers": node.names, "reason": reason} for _, nodes in found for node, reason in nodes]
    return {"products_in_8_bits": sum(count for count, _ in found), "products_in_floats": others}


def _report(graph: Graph, plans: list[Plan], launches: list[dict[str, Any]]) -> dict[str, Any]:
    def total(kind: BufferKind) -> int:
        return sum(plan.block_bytes(kind) for plan in plans)

    return {
        **{
            role: {
                name: {"dtype": str(value.dtype), "shape": value.shape}
                for name, value in values.items()
                if name != RUN.name
            }
            for role, values in (("inputs", graph.inputs), ("outputs", graph.outputs))
        },
        "launches": launches,
        "kernels": len({kernel for plan in plans for kernel in plan.kernels}),
        "memory": {
            "weights": total("constant"),
            "arena": max((plan.block_bytes("arena") for plan in plans), default=0) + total("counter"),
            "inputs": total("input"),
            "outputs": total("output"),
        },
    }


def _show(report: dict[str, Any], graph: Graph) -> None:
    launches = report["launches"]
    display.table(
        {"#": ">", "Operation": "<", "Layers": "<", "Kernel": "<", "MFLOP": ">", "Traffic": ">"},
        (
            [
                str(index),
                launch["operation"],
                display.layers(launch["layers"]),
                launch["kernel"] or "",
                f"{launch['flops'] / 1e6:,.1f}" if launch["flops"] else "",
                display.size(launch["bytes"]) if launch["kernel"] else "",
            ]
            for index, launch in enumerate(launches)
        ),
    )
    if floats := report.get("products_in_floats"):
        print()
        table = ([display.layers(one["layers"]), one["reason"]] for one in floats)
        display.table({f"Not in {report['precision']}": "<", "Why": "<"}, table)
    rows = [("Model", report["model"])]
    for name, port in report["inputs"].items():
        planned, stated = TensorSpec(name, **port), graph.specs[name]
        rows.append(("Input", str(planned) + ("" if stated.shape == planned.shape else f" (the model has {stated})")))
    rows += [("Output", str(TensorSpec(name, **port))) for name, port in report["outputs"].items()]
    gpu = report["gpu"] or "an H100, as no GPU is usable here"
    flops, memory = sum(launch["flops"] for launch in launches), report["memory"]
    parts = ", ".join(f"{name} {display.size(nbytes)}" for name, nbytes in memory.items())
    rows += [
        ("Planned for", f"{gpu} (sm_{report['arch']}), {report['precision']}, untuned"),
        ("Launches", f"{len(launches)}, of {report['kernels']} kernels, doing {flops / 1e9:,.2f} GFLOP"),
        ("Memory", f"{display.size(sum(memory.values()))}: {parts}"),
    ]
    if floats is not None:
        count = report["products_in_8_bits"]
        rows.append(("8 bits", f"{count} of {display.count(count + len(floats), 'product')}"))
    print()
    display.facts(rows)
