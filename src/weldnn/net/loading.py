"""From a model or a saved engine to a `Net`."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from weldnn import formats
from weldnn.devices.opening import find_gpu, open_device, quietly_chosen, start_opening
from weldnn.engine.file import is_engine
from weldnn.engine.saved import Engine
from weldnn.errors import DeviceError, InputError
from weldnn.graph.core import Graph
from weldnn.graph.options import EIGHT_BITS, Options
from weldnn.graph.scales import Scales
from weldnn.net import signature
from weldnn.net.network import Net
from weldnn.net.programs import Programs

_FIRST_FP8_ARCH = 89


def load(
    model: Any,
    weights: Any = None,
    *,
    device: str = "auto",
    precision: str | None = None,
    outputs: Iterable[str] | None = None,
    shapes: signature.ShapesArgument | None = None,
    tune: bool = False,
    keep_fp32: Iterable[str] = (),
    calibration: Any = None,
) -> Net:
    """Reads a model and prepares it.

    Args:
        model: A path (.onnx, .cfg, .prototxt, .tflite, .pb, an engine), such a file's bytes, an `onnx.ModelProto` or a
            built graph.
        weights: For Darknet and Caffe, the path or bytes of the weights, or "random" for seeded random ones.
            For a frozen TensorFlow graph, OpenCV's .pbtxt if it needs one.
        device: "cuda", "cuda:N", "cpu" or "interpret". "auto" is the GPU, or else the CPU with a warning.
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8"; by default an engine's own, and else "fp32".
            Inputs and results have the model's types whichever it is.
        outputs: The tensors to return, inner ones too.
        shapes: Input shapes to prepare now, each a shape or a dict of them by name. They may override declared ones.
        tune: Times candidate kernels for `shapes`, or for the declared shape. The result is cached on disk.
        keep_fp32: Layers or tensors that stay in float32 in half precision.
        calibration: For "int8" and "fp8", typical inputs: an iterable of what `Net.run` takes.
    """
    start_opening(device)
    chosen, kept = None if outputs is None else _names(outputs), _names(keep_fp32)
    if is_engine(model):
        return _load_engine(Engine(model, weights), device, precision, chosen, shapes, tune, kept, calibration)
    options = Options("fp32" if precision is None else precision)
    graph = formats.read(model, weights, chosen)
    return _from_graph(graph, device, options.keeping(graph, kept), chosen, shapes, tune, calibration)


def calibrated(options: Options, graph: Graph, calibration: Any, device: str) -> Options:
    """The options with the scales that their precision needs. `calibration` is inputs, or scales already found."""
    precision = options.precision
    if precision not in EIGHT_BITS:
        if calibration is not None:
            raise InputError(f"calibration= is for precision int8 or fp8, not {precision}")
        return options
    if calibration is None and not options.scales:
        raise InputError(
            f"precision {precision!r} needs typical inputs to find its scales: give calibration=. "
            "A file that is quantised already needs none, and runs as it is written in fp16 or fp32"
        )
    if precision == "fp8" and (gpu := find_gpu(quietly_chosen(device))) and gpu.arch < _FIRST_FP8_ARCH:
        raise DeviceError(
            f"{gpu.name} has no fp8: that needs compute capability {_FIRST_FP8_ARCH / 10}, and it has {gpu.arch / 10}. "
            "Use int8"
        )
    if calibration is None or isinstance(calibration, Scales):
        return replace(options, scales=calibration or options.scales)
    from weldnn.net.calibrating import calibrate

    return replace(options, scales=calibrate(graph, calibration, device, options))


def _from_graph(
    graph: Graph, device: str, options: Options, outputs: list[str] | None, shapes: Any, tune: bool, calibration: Any
) -> Net:
    if outputs is not None:
        graph = graph.select(outputs)
        if not graph.outputs:
            raise InputError("outputs names no tensor")
    wanted = []
    if shapes is not None:
        for entry in signature.as_shapes(graph.specs, shapes):
            graph, admitted = signature.admit_shapes(graph, entry)
            wanted.append(admitted)
    elif (declared := signature.declared_shapes(graph.specs)) is not None:
        wanted.append(declared)
    elif tune:
        raise InputError(
            f"tune=True needs shapes=, since sizes are free in {', '.join(map(str, graph.specs.values()))}"
        )
    options = calibrated(options, graph, calibration, device)
    net = Net(graph, open_device(device, options), options)
    with _preparing(net) as programs:
        for entry in wanted:
            programs.prepare(entry, tune)
        if net.device != "cpu" and not any(program for _, _, program in programs.prepared()):
            from weldnn.net.dry_run import dry_run

            if sample := next(iter(wanted or signature.sample_shapes(graph.specs)), None):
                dry_run(graph, sample, options)
    return net


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def read_graph(model: Any, weights: Any = None) -> Graph:
    """The free graph of whatever `load` takes."""
    return read_model(model, weights)[0]


def read_model(model: Any, weights: Any = None, outputs: list[str] | None = None) -> tuple[Graph, Options]:
    """With an engine's own options, or else the default ones."""
    if is_engine(model):
        return (engine := Engine(model, weights)).graph, engine.options
    return formats.read(model, weights, outputs), Options()


@contextlib.contextmanager
def _preparing(net: Net) -> Iterator[Programs]:
    """A load that fails leaves nothing on the device."""
    try:
        yield net._programs
    except BaseException:
        net.close()
        raise


def _load_engine(
    engine: Engine,
    device: str,
    precision: Any,
    outputs: Any,
    shapes: Any,
    tune: bool,
    keep_fp32: list[str],
    calibration: Any,
) -> Net:
    name, options = engine.reader.name, engine.options
    saved = {tuple(entry.shapes.values()): entry for entry in engine.prepared}
    wanted = [e.shapes for e in engine.prepared] if shapes is None else signature.as_shapes(engine.specs, shapes)
    # The driver is opening the GPU meanwhile, so the plans are read before it is known whether they suit it.
    wants_gpu = device not in ("cpu", "interpret")
    engine.reader.check(keep=engine.gpu["pieces"] if engine.gpu and wants_gpu else 0)
    if wants_gpu:
        from weldnn.devices.saved import SavedDevice
        from weldnn.engine.plans import obstacle
    gpu = find_gpu(device)

    def rebuilt(reason: str) -> Net:
        engine.reader.kept.clear()
        if gpu:
            untuned = "" if tune else ", untuned"
            message = f"{name}: the engine {reason}, so it is rebuilt from its graph{untuned}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        where = gpu.device if gpu else "cpu" if device == "auto" else device
        changed = options.in_precision(precision).keeping(engine.graph, keep_fp32)
        return _from_graph(engine.graph, where, changed, outputs, wanted or None, tune, calibration)

    if precision not in (None, options.precision):
        return rebuilt(f"is in {options.precision}, not {precision}")
    if calibration is not None:
        return rebuilt("is to be calibrated again")
    if keep_fp32 or outputs not in (None, [spec.name for spec in engine.outputs]):
        return rebuilt("was built with other outputs or float32 layers")
    if not gpu:
        return rebuilt("has no GPU to run on")
    if reason := obstacle(engine.gpu, gpu, engine.reader):
        return rebuilt(reason)
    if not all(signature.fits(engine.specs[input], shape) for entry in wanted for input, shape in entry.items()):
        return rebuilt("was built for other shapes")

    restoring = SavedDevice(
        gpu, options, engine.reader, {} if tune and not all(e.tuned for e in engine.prepared) else engine.stages
    )
    net = Net(engine, restoring, options)
    with _preparing(net) as programs:
        for entry in wanted:
            found = saved.get(tuple(entry.values()))
            if found and found.plan and (found.tuned or not tune):
                programs.prepare(entry, found.tuned, functools.partial(restoring.restore, found.plan))
            else:
                programs.prepare(entry, tune or bool(found and found.tuned and engine.stages))
    engine.reader.kept.clear()
    return net
