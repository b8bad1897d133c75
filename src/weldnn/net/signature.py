"""A network's inputs and outputs: what they are, and whether a caller's arrays and shapes suit them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph, suggestion
from weldnn.graph.ops.conv import MatMul
from weldnn.graph.ops.reduce import AlongAxes
from weldnn.graph.ops.sequence import ITEM, STACKED, item_specs
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import FLOAT32, RUN, Array, Shape, TensorSpec, TensorType, is_float, stated

Shapes = dict[str, Shape]
ShapesArgument = Sequence[int] | Mapping[str, Sequence[int]] | Sequence[Sequence[int] | Mapping[str, Sequence[int]]]


def is_on_gpu(given: Any) -> bool:
    """Whether it is a DLPack array in CUDA's device memory or managed memory."""
    try:  # PyTorch's own attribute takes a thirtieth of the time.
        return getattr(given, "is_cuda", None) is True or given.__dlpack_device__()[0] in (2, 13)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return False


def _by_name(specs: Mapping[str, TensorSpec], given: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        if len(known := stated(specs) if RUN.name in specs else specs) != 1:
            raise InputError(f"the model has inputs {list(known)}: give a dict with {what} for each")
        return dict.fromkeys(known, given)
    for name in given:
        if name not in specs:
            raise InputError(f"the model has no input {name!r}, only {list(stated(specs))}{suggestion(name, specs)}")
    return given


def as_feeds(specs: Mapping[str, TensorSpec], inputs: Any, deferring: bool = False) -> dict[str, Any]:
    """The caller's inputs as host arrays of the declared types, in the model's order.

    With `deferring`, GPU arrays are left as they are. A sequence gives its items, and then under its own name an empty
    array of its length, so that the shapes alone tell one plan from another.
    """
    given, feeds = _by_name(specs, inputs, "an array"), dict[str, Any]()
    for name, spec in specs.items():
        if name not in given and name != RUN.name:
            raise InputError(f"input {spec} is missing")
        array = given.get(name, [[0]])
        if spec.is_sequence:
            if not isinstance(array, list | tuple):
                raise InputError(f"input {name!r} is a sequence: give a list of arrays, not {type(array).__name__}")
            items = {f"{name}{ITEM}{index}": item for index, item in enumerate(array)}
            feeds |= as_feeds({item.name: item for item in item_specs(spec, items)}, items, deferring)
            feeds[name] = np.empty((len(items), 0), spec.dtype)
            continue
        if type(array) is not np.ndarray and is_on_gpu(array):
            if not deferring:
                raise InputError(f"input {name!r} is on a GPU, but a host array is needed here")
            feeds[name] = array
            continue
        try:
            array = np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {name!r} is not an array: {error}") from None
        feeds[name] = array if array.dtype == spec.dtype else _convert(array, spec)
    return feeds


def _convert(array: Array, spec: TensorSpec) -> Array:
    if array.dtype.kind in "iub" or (is_float(array.dtype) and is_float(spec.dtype)):
        with np.errstate(over="ignore"):
            converted = array.astype(spec.dtype)
        if is_float(spec.dtype) or np.array_equal(converted, array):
            return converted
    raise InputError(f"input {spec.name!r} holds {array.dtype} values, which are not {spec.dtype}")


def spec_of(specs: Mapping[str, TensorSpec], name: str) -> TensorSpec:
    """Of a feed, which may be a sequence's item."""
    return specs.get(name) or replace(specs[name.rpartition(ITEM)[0]], name=name, is_sequence=False)


def refuse_sequences(graph: Graph, user: str) -> None:
    for spec in *graph.specs.values(), *map(graph.output_specs.get, graph.outputs):
        if spec and spec.is_sequence:
            raise ModelError(f"{user} takes only tensors, and {spec.name!r} is a sequence")


def as_results(specs: Iterable[TensorSpec], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With each sequence's items in a list."""
    results = {}
    for spec in specs:
        start = spec.name + ITEM
        if not spec.is_sequence:
            results[spec.name] = tensors[spec.name]
        elif (stacked := tensors.get(start + STACKED)) is None:
            results[spec.name] = [item for name, item in tensors.items() if name.startswith(start)]
        else:
            results[spec.name] = [_row(stacked, index) for index in range(stacked.shape[0])]
    return results


def _row(array: Any, index: int) -> Any:
    if isinstance(array, np.ndarray):
        return array[index, ...]
    from weldnn.runtime.arrays import rows

    return replace(rows(array, index, 1), shape=array.shape[1:])


def as_out(names: Sequence[str], out: Any) -> dict[str, Any]:
    """The `out` argument by output name. It may leave some out."""
    if not isinstance(out, Mapping):
        if len(names) != 1:
            raise InputError(f"out: the model has outputs {list(names)}: give a dict of buffers by name")
        return {names[0]: out}
    for name in out:
        if name not in names:
            raise InputError(f"out: the model has no output {name!r}, only {list(names)}{suggestion(name, names)}")
    return dict(out)


def host_buffer(name: str, given: Any) -> Array:
    """A view through which results reach the caller's buffer."""
    if is_on_gpu(given):
        raise InputError(f"out {name!r} is on a GPU, but the network is not")
    try:
        array = given if isinstance(given, np.ndarray) else np.from_dlpack(given)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        raise InputError(f"out {name!r} must be an array that can be written, not {type(given).__name__}") from None
    if not array.flags.writeable:
        raise InputError(f"out {name!r} is read-only")
    return array


def check_out(buffers: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    for name, buffer in buffers.items():
        if (buffer.dtype, buffer.shape) != (results[name].dtype, results[name].shape):
            given, needed = (TensorType(x.dtype, x.shape) for x in (buffer, results[name]))
            raise InputError(f"out {name!r} is {given}, but the result is {needed}")


def check_stacking(name: str, shape: Shape, stacked: Shape) -> None:
    if shape != (1, *stacked[1:]) or ITEM in name:
        raise InputError(
            f"the model is fixed at batch 1 and its output {name!r} of shape {shape} "
            "cannot be stacked, so run the pictures one at a time"
        )


def as_stream(stream: Any) -> int:
    """The handle of a stream of PyTorch, CuPy or cuda.core, or the handle itself."""
    if protocol := getattr(stream, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 1 << 64:
        raise InputError(f"stream must be a CUDA stream of PyTorch or CuPy, or its handle, not {stream!r}")
    return handle


def fits(spec: TensorSpec, shape: Shape) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape, shape, strict=False)
    return len(spec.shape) == len(shape) and all(want == got for want, got in sizes if isinstance(want, int))


def pictures_apart(specs: Mapping[str, TensorSpec], shapes: Shapes) -> tuple[int, list[str]] | None:
    """Checks the shapes. If they hold a batch for a model fixed at one picture: its size, and the inputs with it."""
    batched = []
    for name, shape in shapes.items():
        spec = spec_of(specs, name)
        if fits(spec, shape):
            continue
        if not (len(shape) > 1 and spec.shape and spec.shape[0] == 1 and fits(spec, (1, *shape[1:]))):
            raise InputError(f"input {spec} cannot take shape {shape}{_advice(spec, shape)}")
        batched.append(name)
    counts = {shapes[name][0] for name in batched}
    if len(counts) > 1:
        raise InputError(f"inputs {batched} hold different numbers of pictures")
    return (counts.pop(), batched) if batched else None


def _advice(spec: TensorSpec, shape: Shape) -> str:
    if fits(spec, (1, *shape)):
        return "; add a batch axis, as in x[None]"
    if len(shape) >= 3 and fits(spec, (1, shape[-1], *shape[-3:-1])):
        return "; it takes a batch with channels before height and width"
    if len(shape) == len(spec.shape or ()) and shape[1:2] == (spec.shape or ())[1:2]:
        return "; `shapes=` can override the declared size when loading"
    return ""


def declared_shapes(specs: Mapping[str, TensorSpec]) -> Shapes | None:
    shapes = {name: spec.declared for name, spec in specs.items() if spec.declared is not None}
    return shapes if len(shapes) == len(specs) else None


def as_shapes(specs: Mapping[str, TensorSpec], argument: Any) -> list[Shapes]:
    """The `shapes` argument as full sets of input shapes. One shape or one dict may stand alone."""
    alone = isinstance(argument, Mapping) or not np.iterable(argument) or any(map(np.isscalar, argument))
    sets = []
    for entry in [argument] if alone else argument:
        given, shapes = _by_name(specs, entry, "a shape"), {}
        for name, spec in specs.items():
            if spec.is_sequence:
                raise InputError(f"shapes: input {name!r} is a sequence, which is planned for at its first run")
            shape: Any = given.get(name, spec.declared)
            if not np.iterable(shape) or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
                raise InputError(f"shapes: input {spec} needs a shape of whole numbers, not {shape!r}")
            shapes[name] = tuple(map(int, shape))
            if spec.shape is not None and len(spec.shape) != len(shapes[name]):
                raise InputError(f"shapes: input {spec} cannot take shape {shapes[name]}, which has another rank")
        sets.append(shapes)
    return sets


def _output_types(graph: Graph, shapes: Shapes) -> dict[str, TensorType] | None:
    try:
        return {name: value.type for name, value in specialize(graph, shapes).outputs.items()}
    except (ModelError, DataDependentShape):
        return None


def _keeps_pictures_apart(graph: Graph, ones: Shapes, shapes: Shapes, count: int) -> bool:
    """Whether a batch stacks the results, makes every tensor `count` times larger, and lengthens no sum."""
    try:
        single, batch = specialize(graph, ones), specialize(graph, shapes)
    except (ModelError, DataDependentShape):
        return False
    stacked = [(count, *value.shape[1:]) for value in single.outputs.values() if value.shape[:1] == (1,)]
    grown = {(size * count, length) for size, length in _work(single)}
    return [value.shape for value in batch.outputs.values()] == stacked and _work(batch) == grown


def _work(graph: Graph) -> set[tuple[int, int]]:
    """The size of each tensor, with the length of the axes that it is computed along."""
    work = {(value.type.size, 1) for value in graph.inputs.values()}
    for node in graph.nodes:
        axes = node.op.axes if isinstance(node.op, AlongAxes) else (-1,) if isinstance(node.op, MatMul) else ()
        length = math.prod(node.inputs[0].shape[axis] for axis in axes)
        work.update((value.type.size, length) for value in node.outputs)
    return work


def admit_shapes(graph: Graph, shapes: Shapes) -> tuple[Graph, Shapes]:
    """Frees the declared sizes that these shapes override, and gives the shapes to prepare.

    A batch of 1 stays fixed, and pictures run apart, unless the graph itself keeps them apart.
    """
    ones = {
        name: (1, *shape[1:]) if len(shape) > 1 and (graph.specs[name].shape or ())[:1] == (1,) else shape
        for name, shape in shapes.items()
    }
    if ones != shapes:
        count = next(shape[0] for name, shape in shapes.items() if shape != ones[name])
        shapes = shapes if _keeps_pictures_apart(graph, ones, shapes, count) else ones
    specs = dict(graph.specs)
    for name, spec in graph.specs.items():
        if spec.shape is not None and not fits(spec, shapes[name]):
            sizes = zip(spec.shape, shapes[name], strict=True)
            specs[name] = replace(spec, shape=tuple(None if isinstance(n, int) and n != m else n for n, m in sizes))
    return (graph if specs == graph.specs else replace(without_output_shapes(graph), specs=specs)), shapes


def without_output_shapes(graph: Graph) -> Graph:
    return replace(graph, output_specs={name: spec for name, spec in graph.output_specs.items() if spec.is_sequence})


def output_specs(graph: Graph) -> list[TensorSpec]:
    """What the model states, or else what its shapes show: a size that changes with the free ones is free."""
    given = [graph.output_specs.get(name) for name in graph.outputs]
    if all(spec and (spec.shape is not None or spec.is_sequence) for spec in given):
        return list(filter(None, given))
    distinct = {str(shapes): shapes for shapes in sample_shapes(graph.specs)}.values()
    samples = list(filter(None, (_output_types(graph, shapes) for shapes in distinct)))
    specs = []
    for name, spec in zip(graph.outputs, given, strict=True):
        types = [sample[name] for sample in samples if name in sample]
        if not types or len({t.rank for t in types}) > 1:
            specs.append(spec or TensorSpec(name, types[0].dtype if types else FLOAT32, None))
        else:
            axes = zip(*(t.shape for t in types), strict=True)
            specs.append(TensorSpec(name, types[0].dtype, tuple(n[0] if len(set(n)) == 1 else None for n in axes)))
    return specs


def sample_shapes(specs: Mapping[str, TensorSpec]) -> Iterable[Shapes]:
    """Likely input shapes: the usual ones, then with a larger batch, then with larger pictures."""
    if any(spec.shape is None for spec in specs.values()):
        return
    for batch, size in (1, 1), (2, 1), (1, 2):
        shapes = {}
        for name, spec in specs.items():
            free = spec.shape or ()
            base = spec.declared or tuple(n if isinstance(n, int) else 224 if i else 1 for i, n in enumerate(free))
            factors = [1 if isinstance(n, int) else size if i else batch for i, n in enumerate(free)]
            shapes[name] = tuple(n * factor for n, factor in zip(base, factors, strict=True))
        yield shapes
