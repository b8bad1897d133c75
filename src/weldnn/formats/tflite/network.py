"""A whole model. A quantised tensor has two forms in the graph: its stored integers, and the real numbers they mean."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.errors import ModelError
from weldnn.formats import custom
from weldnn.formats.source import Source
from weldnn.formats.tensorflow.table import OperatorBuilder
from weldnn.formats.tflite.constants import array_of, element_type
from weldnn.formats.tflite.file import Model, Step, Tensor, parse
from weldnn.formats.tflite.metadata import described
from weldnn.formats.tflite.operators import MOVING, TRANSLATORS, flexible_options
from weldnn.graph.builder import check_node_count
from weldnn.graph.core import Graph, Value, suggestion
from weldnn.graph.op import as_tuple
from weldnn.graph.ops.quantize import Dequantize, Quantize
from weldnn.graph.types import FLOAT32, Array, Unsupported, require

MOST_UNPACKED = 1 << 28
"""The most elements that a model's sparse and 4-bit weights may have in all, beyond twice the bytes of its file."""

_ACTIVATIONS: dict[int, tuple[str, dict[str, float]]] = {
    0: ("identity", {}),
    1: ("relu", {}),
    2: ("clip", {"floor": -1.0, "ceiling": 1.0}),
    3: ("clip", {}),
    4: ("tanh", {}),
}
_QUANTISED = "int4", "int8", "uint8", "int16", "uint16"
_CONTROL_FLOW = "IF", "WHILE", "CALL_ONCE", "VAR_HANDLE", "STABLEHLO_WHILE"


def read(source: Source, outputs: Sequence[str] | None = None) -> Graph:
    """The model's free graph, or with `outputs` only what those need.

    One `ModelError` lists everything in it that is not supported.
    """
    model = parse(source)
    check_node_count(len(model.steps), source.name)
    unpacked = sum(math.prod(t.shape) for t in model.tensors if t.data is not None and (t.sparsity or t.type == "int4"))
    if unpacked > MOST_UNPACKED + 2 * len(source.data):
        raise ModelError(f"{source.name}: its sparse weights are over the limit of {MOST_UNPACKED} elements")
    return Reader(source.name, model).read(outputs, described(source, model))


def _is_quantised(tensor: Tensor) -> bool:
    return tensor.type in _QUANTISED and bool(tensor.scale.any())


class Reader(OperatorBuilder):
    def __init__(self, file: str, model: Model) -> None:
        super().__init__()
        self._file, self._model, self.tensors = file, model, model.tensors
        self._stored: dict[int, Value] = {}
        self._real: dict[int, Value] = {}
        self.positions: dict[int, Value] = {}
        """Those of MediaPipe's pooling. They are not numbered as in the file, so only unpooling may read them."""
        self._labels, taken = dict[int, str](), set[str]()
        for index in dict.fromkeys([*model.inputs, *model.outputs, *range(len(self.tensors))]):
            name = self.tensors[index].name or f"tensor_{index}"
            while name in taken:
                name += f"_{index}"
            taken.add(self._labels.setdefault(index, name))

    def read(self, names: Sequence[str] | None, metadata: dict[str, str]) -> Graph:
        ends, steps = self._needed_for(names) if names else (self._model.outputs, self._model.steps)
        for index in self._model.inputs:
            tensor, name = self.tensors[index], self._labels[index]
            try:
                free = tuple(None if n < 0 else m for n, m in zip(tensor.signature, tensor.shape, strict=False))
                self._stored[index] = self.input(name, free or tensor.shape, element_type(tensor), _declared(tensor))
            except Unsupported as reason:
                raise ModelError(f"{self._file}: input {name!r}: {reason}") from None
        for step in steps:
            name = self._labels[step.outputs[0]] if step.outputs else step.type
            where = f"{self._file}: node {name!r} ({step.type if step.type.isprintable() else ascii(step.type)})"
            if step.type in _CONTROL_FLOW and not custom.has(step.type):
                raise ModelError(f"{where}: control flow is not supported; convert the model to ONNX with tf2onnx")
            try:
                with self.layer(name, origin=self._file):
                    self._take(step)
            except Unsupported as reason:
                self._stored.update(dict.fromkeys(step.outputs, self.refuse(where, reason)))
        outputs = {}
        for index in ends:
            try:
                outputs[self._labels[index]] = self.stored(index)
            except Unsupported as reason:
                raise ModelError(f"{self._file}: output {self._labels[index]!r}: {reason}") from None
        return self.finish(outputs, metadata)

    def _needed_for(self, names: Sequence[str]) -> tuple[Sequence[int], list[Step]]:
        indices = {name: index for index, name in self._labels.items()}
        for name in names:
            if name not in indices:
                raise ModelError(f"the model has no tensor named {name!r}{suggestion(name, indices)}")
        needed, steps = {indices[name] for name in names}, []
        for step in reversed(self._model.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        return [indices[name] for name in names], steps[::-1]

    def stored(self, index: int) -> Value:
        if index not in self._stored:
            tensor = self.tensors[index]
            is_empty = tensor.data is None and not math.prod(tensor.shape)
            require(index not in self.positions, "only MaxUnpooling2D can take a pooling's positions")
            require(tensor.data is not None or is_empty, f"nothing before it computes {self._labels[index]!r}")
            array = np.zeros(tensor.shape, element_type(tensor)) if is_empty else array_of(tensor)
            self._stored[index] = self.constant(array, array.dtype)
        return self._stored[index]

    def real(self, index: int, order: Sequence[int] | None = None) -> Value:
        """Weights get their order of axes before they are dequantised, so that their product can stay in 8 bits."""
        tensor = self.tensors[index]
        if order is None and index in self._real:
            return self._real[index]
        x = self.transpose(self.stored(index), order) if order else self.stored(index)
        if not _is_quantised(tensor):
            return x
        require(order is None or len(order) == len(tensor.shape), f"its weights have the shape {tensor.shape}")
        y = self.apply(Dequantize(), x, *(a.transpose(order) if a.ndim else a for a in _scale_and_zero(tensor)))
        return y if order else self._real.setdefault(index, y)

    def only_moves(self, step: Step, types: Any = MOVING) -> bool:
        """Whether its results are its inputs' integers in other places."""
        tensors = [self.tensors[index] for index in (*step.inputs, *step.outputs) if index >= 0]
        kinds = {(t.type, t.scale.tobytes(), t.zero.tobytes()) for t in tensors if _is_quantised(t)}
        is_alike = len(kinds) == 1 and all(len(t.scale) == 1 for t in tensors if _is_quantised(t))
        is_plain = not step.options.get("fused_activation_function") and _is_quantised(tensors[-1])
        return step.type in types and is_alike and is_plain

    def _take(self, step: Step) -> None:
        require(step.outputs, "this operator is not supported")
        if custom.has(step.type):
            results: Sequence[Value] = self._custom(step)
        else:
            require(
                not step.type.startswith("Flex"), "TensorFlow's own operators are not supported; convert without them"
            )
            require(step.type in TRANSLATORS, "this operator is not supported")
            results = as_tuple(TRANSLATORS[step.type](self, step))
        require(len(results) == len(step.outputs), f"it gives {len(results)} outputs, not {len(step.outputs)}")
        is_stored = step.type in ("CAST", "DENSIFY") or (self.only_moves(step) and not custom.has(step.type))
        for position, (index, y) in enumerate(zip(step.outputs, results, strict=True)):
            tensor = self.tensors[index]
            if position and step.type == "MaxPoolingWithArgmax2D" and not custom.has(step.type):
                self.positions[index] = y
                continue
            y = y if "LSTM" in step.type or custom.has(step.type) else self._activated(y, step)
            if _is_quantised(tensor) and not is_stored:
                if self.only_moves(step, ("PAD",)):  # Zero is exact, and so the padding can join a convolution.
                    self._real[index] = y
                y = self.apply(Quantize(element_type(tensor)), self.cast(y, FLOAT32), *_scale_and_zero(tensor))
            elif not (y.constant and y.dtype == element_type(tensor)):
                y = self.cast(y, element_type(tensor))
            self._stored[index] = self.name(y, self._labels[index])

    def _activated(self, y: Value, step: Step) -> Value:
        code = step.options.get("fused_activation_function", 0)
        require(code in _ACTIVATIONS, f"activation {code} is not supported")
        return self.activation(y, _ACTIVATIONS[code][0], **_ACTIVATIONS[code][1])

    def _custom(self, step: Step) -> Sequence[Value]:
        attributes = step.options
        if step.custom:
            attributes = {"options": step.custom}
            with contextlib.suppress(Unsupported):  # An operator's options may be in any form.
                attributes = flexible_options(step)
        inputs: list[Value | Array | None] = [None if index < 0 else self._for_user(index) for index in step.inputs]
        return custom.add(self, step.type, inputs, attributes, len(step.outputs), channels_last=True)

    def _for_user(self, index: int) -> Value | Array:
        tensor, stored = self.tensors[index], self.stored(index)
        if stored.constant and _is_quantised(tensor):
            return Dequantize().reference(stored.constant.array, *_scale_and_zero(tensor))
        return self.real(index)


def _declared(tensor: Tensor) -> tuple[int, ...] | None:
    """The converter writes 1 for a free size, which suits a batch but no picture."""
    return (
        None
        if any(n < 0 and m == 1 for n, m in zip(tensor.signature[1:], tensor.shape[1:], strict=False))
        else tensor.shape
    )


def _scale_and_zero(tensor: Tensor) -> tuple[Array, Array]:
    """As they broadcast against the tensor."""
    count, rank = len(tensor.scale), len(tensor.shape)
    fits = count == 1 or (0 <= tensor.axis < rank and tensor.shape[tensor.axis] == count)
    sound = fits and len(tensor.zero) in (0, 1, count) and (np.isfinite(tensor.scale) & (tensor.scale >= 0)).all()
    require(sound, f"the scales of {tensor.name!r} are damaged")
    shape = () if count == 1 else [count if axis == tensor.axis else 1 for axis in range(rank)]
    zero = np.broadcast_to(tensor.zero if len(tensor.zero) else 0, count)
    return tensor.scale.reshape(shape), zero.astype(FLOAT32).reshape(shape)
