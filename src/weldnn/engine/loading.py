"""`load` for a saved engine."""

import functools
import warnings
from typing import Any

from weldnn import signature
from weldnn.compiler.backend import Options, find_gpu
from weldnn.engine.saved import Engine
from weldnn.errors import ModelError
from weldnn.net import Net, Outline, from_graph


def load_engine(
    location: Any,
    weights: Any,
    device: str,
    precision: str | None,
    outputs: list[str] | None,
    shapes: signature.ShapesArgument | None,
    tune: bool,
    keep_fp32: list[str],
) -> Net:
    engine = Engine(location)
    name, options = engine.reader.name, engine.options
    if weights is not None:
        raise ModelError(f"{name}: an engine holds its own weights, so `weights` must be left out")
    saved = {tuple(entry.shapes.values()): entry for entry in engine.prepared}
    wanted = [e.shapes for e in engine.prepared] if shapes is None else signature.as_shapes(engine.specs, shapes)
    # The driver is opening the GPU meanwhile, so the plans are read before it is known whether they suit it.
    wants_gpu = device not in ("cpu", "interpret")
    engine.reader.check(keep=engine.gpu["pieces"] if engine.gpu and wants_gpu else 0)
    if wants_gpu:
        from weldnn.engine.plans import SavedBackend, obstacle
    gpu = find_gpu(device)

    def rebuilt(reason: str) -> Net:
        engine.reader.kept.clear()
        if gpu:
            untuned = "" if tune else ", untuned"
            message = f"{name}: the engine {reason}, so it is rebuilt from its graph{untuned}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        where = gpu.device if gpu else "cpu" if device == "auto" else device
        changed = Options(precision or options.precision, options.keep_fp32)
        return from_graph(engine.graph, where, changed, outputs, wanted or None, tune, keep_fp32)

    if precision not in (None, options.precision):
        return rebuilt(f"is in {options.precision}, not {precision}")
    if keep_fp32 or outputs not in (None, [spec.name for spec in engine.outputs]):
        return rebuilt("was built with other outputs or float32 layers")
    if not gpu:
        return rebuilt("has no GPU to run on")
    if reason := obstacle(engine.gpu, gpu, engine.reader):
        return rebuilt(reason)
    keys = [tuple(entry.values()) for entry in wanted]
    if not all(signature.fits(engine.specs[input], shape) for entry in wanted for input, shape in entry.items()):
        return rebuilt("was built for other shapes")

    backend = SavedBackend(gpu, options, engine.reader)
    names = [spec.name for spec in engine.outputs]
    outline = Outline(engine.specs, names, engine.metadata, lambda: engine.graph, lambda: "graph" in vars(engine))
    net = Net(outline, backend, options)
    net.outputs = engine.outputs
    with net._preparing():
        for key, entry in dict(zip(keys, wanted, strict=True)).items():
            found = saved.get(key)
            if found and found.plan and (found.tuned or not tune):
                net._programs.adopt(entry, functools.partial(backend.restore, found.plan), found.tuned)
            else:
                net._programs.prepare(entry, tune)
    engine.reader.kept.clear()
    return net
