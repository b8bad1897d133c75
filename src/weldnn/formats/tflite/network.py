"""A whole model. A quantised tensor has two forms in the graph: its stored integers, and the real numbers they mean."""

import contextlib
import math
from collections.abc import Container, Sequence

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

_BOUNDS, _TANH = {0: (), 1: (0,), 2: (-1, 1), 3: (0, 6)}, 4
"""The activations within an operator: a floor and a ceiling, or tanh."""
_PRODUCTS = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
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
        self._real: dict[tuple[int, Sequence[int] | None, bool], Value] = {}
        self._padded: dict[int, tuple[int, Value]] = {}
        """What a quantised tensor is the padding of. Its real numbers are padded anew, for a convolution to absorb."""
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

    def real(self, index: int, order: Sequence[int] | None = None, in_steps: bool = False) -> Value:
        """The numbers that a tensor stands for, or with `in_steps` those divided by its scale.

        Weights get their order of axes before they are dequantised, so that their product can stay in 8 bits.
        """
        tensor = self.tensors[index]
        if (key := (index, order, in_steps)) not in self._real:
            source, pads = self._padded.get(index, (index, None)) if order is None else (index, None)
            y = self.transpose(self.stored(index), order) if order else self.stored(source)
            if _is_quantised(tensor):
                require(order is None or len(order) == len(tensor.shape), f"its weights have the shape {tensor.shape}")
                scale, zero = (term.transpose(order) if term.ndim and order else term for term in _terms(tensor))
                y = self.apply(Dequantize(), y, np.float32(1) if in_steps else scale, zero)
            self._real[key] = self.operator("Pad", [y, pads])[0] if pads else y
        return self._real[key]

    def sums_integers(self, step: Step) -> bool:
        """Whether it is a product in 8 bits, which sums whole numbers exactly and is scaled last, as in LiteRT.

        Scaling first would round a few ties the other way, and later layers make that several steps.
        """
        if step.type not in _PRODUCTS or custom.has(step.type) or len(step.inputs) < 2 or min(step.inputs[:2]) < 0:
            return False
        x, w, y = (self.tensors[index] for index in (*step.inputs[:2], step.outputs[0]))
        narrow = all(_is_quantised(tensor) and tensor.type.endswith("int8") for tensor in (x, w, y))
        by_filter = len(w.scale) == 1 or w.axis == (3 if step.type == "DEPTHWISE_CONV_2D" else 0)
        only_clips = step.options.get("fused_activation_function") != _TANH
        return narrow and by_filter and only_clips and len(x.scale) == len(y.scale) == 1

    def keeps_scale(self, step: Step, types: Container[str] = MOVING) -> bool:
        """Whether it is of these types, and its inputs and results are integers of one scale."""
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
        is_stored = step.type in ("CAST", "DENSIFY") or (self.keeps_scale(step) and not custom.has(step.type))
        for position, (index, y) in enumerate(zip(step.outputs, results, strict=True)):
            tensor = self.tensors[index]
            if position and step.type == "MaxPoolingWithArgmax2D" and not custom.has(step.type):
                self.positions[index] = y
                continue
            y = y if "LSTM" in step.type or custom.has(step.type) else self._activated(y, step)
            if _is_quantised(tensor) and not is_stored:
                if self.keeps_scale(step, ["PAD"]) and not custom.has(step.type):
                    self._padded[index] = step.inputs[0], self.stored(step.inputs[1])
                scale, zero = _terms(tensor)
                scale = np.ones_like(scale) if self.sums_integers(step) else scale
                y = self.apply(Quantize(element_type(tensor)), self.cast(y, FLOAT32), scale, zero)
            elif not (y.constant and y.dtype == element_type(tensor)):
                y = self.cast(y, element_type(tensor))
            self._stored[index] = self.name(y, self._labels[index])

    def _activated(self, y: Value, step: Step) -> Value:
        code = step.options.get("fused_activation_function", 0)
        require(code in _BOUNDS or code == _TANH, f"activation {code} is not supported")
        if code == _TANH:
            return self.map("tanh", y)
        unit = float(self.tensors[step.outputs[0]].scale[0]) if self.sums_integers(step) else 1
        for function, bound in zip(("max", "min"), _BOUNDS[code], strict=False):
            y = self.map(function, y, bound / unit)
        return y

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
            return Dequantize().reference(stored.constant.array, *_terms(tensor))
        return self.real(index)


def _declared(tensor: Tensor) -> tuple[int, ...] | None:
    """The converter writes 1 for a free size, which suits a batch but no picture."""
    return (
        None
        if any(n < 0 and m == 1 for n, m in zip(tensor.signature[1:], tensor.shape[1:], strict=False))
        else tensor.shape
    )


def _terms(tensor: Tensor) -> tuple[Array, Array]:
    """Its scale and zero point, as they broadcast against the tensor."""
    count, rank = len(tensor.scale), len(tensor.shape)
    fits = count == 1 or (0 <= tensor.axis < rank and tensor.shape[tensor.axis] == count)
    sound = fits and len(tensor.zero) in (0, 1, count) and (np.isfinite(tensor.scale) & (tensor.scale >= 0)).all()
    require(sound, f"the scales of {tensor.name!r} are damaged")
    shape = () if count == 1 else [count if axis == tensor.axis else 1 for axis in range(rank)]
    zero = np.broadcast_to(tensor.zero if len(tensor.zero) else 0, count)
    return tensor.scale.reshape(shape), zero.astype(FLOAT32).reshape(shape)
