"""A .tflite file as plain records. FlatBuffers checks no offset, so all reading of the file is done here, at once."""

import contextlib
import functools
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from weldnn.errors import ModelError
from weldnn.formats.source import Source
from weldnn.graph.builder import MAX_NODES
from weldnn.graph.trace import MAX_ELEMENTS
from weldnn.graph.types import MAX_RANK, Array, Shape, Unsupported, require

MOST_READ = 8
"""Tables may share what they point to. Names and lists may add up to this many times the file's size."""


@dataclass(frozen=True)
class Level:
    """One level of a sparse tensor's tree: dense, or compressed with these arrays."""

    size: int
    segments: Array | None
    indices: Array | None


@dataclass(frozen=True)
class Sparsity:
    order: tuple[int, ...]
    blocked: tuple[int, ...]
    levels: tuple[Level, ...]


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    shape: Shape
    signature: Shape
    """The shape with -1 for each free size, or empty."""
    data: Array | None
    """A constant's bytes."""
    scale: Array
    zero: Array
    axis: int
    """That of the scales, if there are several."""
    sparsity: Sparsity | None
    is_variable: bool


@dataclass(frozen=True)
class Step:
    type: str
    inputs: tuple[int, ...]
    """An absent one is -1."""
    outputs: tuple[int, ...]
    options: dict[str, Any]
    custom: bytes | None
    """A custom operator's options."""


@dataclass(frozen=True)
class Model:
    tensors: list[Tensor]
    steps: list[Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    metadata: bytes | None


@functools.cache
def names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


@contextlib.contextmanager
def as_damage(source: Source, what: str = "the file") -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        raise ModelError(f"{source.name}: {what} is damaged: {reason}") from None
    except (struct.error, TypeError, ValueError, IndexError, OverflowError):
        cause = f"{what} is cut short or damaged: an offset or a size in it points outside it"
        raise ModelError(f"{source.name}: {cause}") from None


def parse(source: Source) -> Model:
    """The first subgraph, which is the model's main one."""
    if source.data[4:8] != b"TFL3":
        raise ModelError(f"{source.name}: this is not a TensorFlow Lite model, or its start is damaged")
    with as_damage(source):
        return _Parser(source.data).model()


@functools.cache
def _getters(table: type) -> dict[str, str]:
    """For each field of a table of options, by its name in the schema, the method that reads it."""
    methods = [name for name in vars(table) if not re.search("^_|^Init$|^GetRootAs|Identifier$|Length$|IsNone$", name)]
    fields = [name for name in methods if not name.endswith("AsNumpy")]
    vectors = {name: f"{name}AsNumpy" for name in fields if f"{name}AsNumpy" in methods}
    return {re.sub("(?<=.)(?=[A-Z])", "_", name).lower(): vectors.get(name, name) for name in fields}


def _vector(found: Any) -> Array:
    """The schema's code gives 0 for an absent one."""
    return found if isinstance(found, np.ndarray) else np.zeros(0, np.uint8)


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data, self._allowance = data, MOST_READ * len(data)
        self._root = tflite.Model.GetRootAs(data)

    def model(self) -> Model:
        root = self._root
        require(root.Version() == 3, f"its schema has version {root.Version()}, not 3")
        require(root.SubgraphsLength(), "it has no subgraph")
        graph = root.Subgraphs(0)
        buffers = list(map(self._buffer, self._tables(root.Buffers, root.BuffersLength())))
        codes = list(map(self._code, self._tables(root.OperatorCodes, root.OperatorCodesLength())))
        tensors = [self._tensor(one, buffers) for one in self._tables(graph.Tensors, graph.TensorsLength())]
        steps = [self._step(one, codes) for one in self._tables(graph.Operators, graph.OperatorsLength())]
        inputs, outputs = self._ints(graph.InputsAsNumpy()), self._ints(graph.OutputsAsNumpy())
        named = [*inputs, *outputs]
        for step in steps:
            named += [*step.outputs, *(index for index in step.inputs if index != -1)]
        for index in named:
            require(0 <= index < len(tensors), f"it names tensor {index}, and has {len(tensors)}")
        require(outputs, "it has no outputs")
        entries = {self._text(e.Name()): e.Buffer() for e in self._tables(root.Metadata, root.MetadataLength())}
        metadata = buffers[entries["TFLITE_METADATA"]].tobytes() if "TFLITE_METADATA" in entries else None
        return Model(tensors, steps, inputs, outputs, metadata)

    def _spend(self, size: int) -> None:
        self._allowance -= size
        require(self._allowance >= 0, "its names and lists are larger than the file")

    def _tables(self, get: Callable[[int], Any], count: int) -> Iterator[Any]:
        if 4 * count > len(self._data):
            raise IndexError
        require(count <= 4 * MAX_NODES, f"a list of {count} is over the limit of {4 * MAX_NODES}")
        return map(get, range(count))

    def _ints(self, found: Any) -> tuple[int, ...]:
        self._spend(_vector(found).nbytes)
        return tuple(_vector(found).tolist())

    def _text(self, found: bytes | None) -> str:
        self._spend(len(found or b""))
        return (found or b"").decode(errors="replace")

    def _buffer(self, buffer: Any) -> Array:
        if buffer.Offset() > 1:  # Past 2 GB, and from newer converters, weights follow the FlatBuffer.
            return np.frombuffer(self._data, np.uint8, int(np.int64(buffer.Size())), buffer.Offset())
        return _vector(buffer.DataAsNumpy())

    def _code(self, code: Any) -> tuple[str, bool]:
        """An operator's type, and whether it is a custom one."""
        if (number := code.BuiltinCode()) == tflite.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode()), True
        return names_in(tflite.BuiltinOperator).get(number, f"builtin operator {number}"), False

    def _tensor(self, tensor: Any, buffers: list[Array]) -> Tensor:
        name, shape = self._text(tensor.Name()), self._ints(tensor.ShapeAsNumpy())
        signature, quantization = self._ints(tensor.ShapeSignatureAsNumpy()), tensor.Quantization()
        sound = len(shape) <= MAX_RANK and min(shape, default=0) >= 0 and len(signature) in (0, len(shape))
        require(
            sound and math.prod(filter(None, shape)) <= MAX_ELEMENTS, f"{name[:200]!r} has shape {shape[:MAX_RANK]}"
        )
        index = tensor.Buffer()
        require(index < max(len(buffers), 1), f"it names buffer {index}, and has {len(buffers)}")
        data = buffers[index] if index and len(buffers[index]) else None
        scale = _vector(quantization and quantization.ScaleAsNumpy())
        zero = _vector(quantization and quantization.ZeroPointAsNumpy())
        self._spend(scale.nbytes // 4)
        type = names_in(tflite.TensorType).get(tensor.Type(), f"type {tensor.Type()}").lower()
        if quantization and quantization.DetailsType():
            type = f"{type} in blocks"
        axis = quantization.QuantizedDimension() if quantization else 0
        sparsity = tensor.Sparsity() and self._sparsity(tensor.Sparsity())
        return Tensor(name, type, shape, signature, data, scale, zero, axis, sparsity, tensor.IsVariable())

    def _sparsity(self, sparsity: Any) -> Sparsity:
        def vector(kind: int, table: Any) -> Array | None:
            if not kind or table is None:
                return None
            require(kind in names_in(tflite.SparseIndexVector), f"a sparse tensor has indices of kind {kind}")
            values = getattr(tflite, names_in(tflite.SparseIndexVector)[kind])()
            values.Init(table.Bytes, table.Pos)
            return _vector(values.ValuesAsNumpy())

        require(sparsity.DimMetadataLength() <= MAX_RANK, f"a sparse tensor has more than {MAX_RANK} levels")
        levels = []
        for level in self._tables(sparsity.DimMetadata, sparsity.DimMetadataLength()):
            kinds = (level.ArraySegmentsType(), level.ArrayIndicesType()) if level.Format() else (0, 0)
            arrays = map(vector, kinds, (level.ArraySegments(), level.ArrayIndices()))
            levels.append(Level(level.DenseSize(), *arrays))
        order, blocked = self._ints(sparsity.TraversalOrderAsNumpy()), self._ints(sparsity.BlockMapAsNumpy())
        return Sparsity(order, blocked, tuple(levels))

    def _step(self, step: Any, codes: list[tuple[str, bool]]) -> Step:
        require(step.OpcodeIndex() < len(codes), f"it names operator code {step.OpcodeIndex()}, and has {len(codes)}")
        (type, is_custom), options = codes[step.OpcodeIndex()], {}
        kind = getattr(tflite, names_in(tflite.BuiltinOptions).get(step.BuiltinOptionsType(), ""), None)
        if kind and (table := step.BuiltinOptions()):
            (fields := kind()).Init(table.Bytes, table.Pos)
            for name, method in _getters(kind).items():
                value = getattr(fields, method)()
                options[name] = self._ints(value) if method.endswith("AsNumpy") else value
        custom = _vector(step.CustomOptionsAsNumpy())
        self._spend(len(custom))
        inputs, outputs = self._ints(step.InputsAsNumpy()), self._ints(step.OutputsAsNumpy())
        return Step(type, inputs, outputs, options, custom.tobytes() if is_custom else None)
