"""Writes the Triton source of readers and epilogues."""

import functools
import math
from collections import Counter
from typing import Any

from weldnn.graph.elements import BOOL, Element
from weldnn.graph.ops.fused import Step
from weldnn.graph.ops.pointwise import Cast, Map
from weldnn.graph.ops.quantize import Dequantize, Saturate, limits
from weldnn.graph.types import BFLOAT16, FLOAT32, FP8, Array, DType
from weldnn.kernels.common import scalar
from weldnn.kernels.common.access import Epilogue, Frame, Reader
from weldnn.kernels.common.call import Aligned, Real, Size, Written
from weldnn.kernels.common.layout import Modes
from weldnn.kernels.common.tensor import Tensor
from weldnn.plan.kernel import Generated

INTRINSICS = "decode", "narrow", "saturate", "widen", "zeroed"
HEADER = f"""\
import triton
import triton.language as tl
from weldnn.kernels.common import scalar
from weldnn.kernels.common.intrinsics import {", ".join(INTRINSICS)}
"""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "equal": "==", "less": "<", "less_equal": "<=", "neg": "* -1"}
_OPERATORS |= {"bit_and": "&", "bit_or": "|", "bit_xor": "^"}
"""Written in place, which compiles faster than a call."""
_HALVES = {"float16": "fp16", BFLOAT16: "bf16"}


@functools.cache
def register_type(dtype: DType) -> str:
    return "tl.float32" if dtype.name in _HALVES else "tl.int1" if dtype.kind == "b" else f"tl.{dtype}"


class Code:
    """The functions for one argument of a kernel. That argument is `items`: the functions, then what they index."""

    def __init__(self, name: str, what: Reader | Epilogue) -> None:
        self.source = ""
        self.items: list[Any] = []
        if isinstance(what, Reader):
            self._reader(name, what)
        else:
            self._epilogue(name, what)

    def _reader(self, name: str, reader: Reader) -> None:
        self.items += Generated(f"{name}_read"), reader.tensor
        rows, columns = self._offsets(reader.tensor, reader.frame)
        address = f"a[1] + ({rows or '0 * m'}) + ({columns or '0 * c'})"
        eviction = ", eviction_policy='evict_last'" if reader.again else ""
        self._function(
            f"{name}_read(a, m, c, rows, columns)", [f"return tl.load({address}, rows & columns, 0.0{eviction})"]
        )

    def _epilogue(self, name: str, epilogue: Epilogue) -> None:
        self.items += Generated(f"{name}_fetch"), Generated(f"{name}_finish")
        loads, lines = list[str](), [f"r{index} = values[{index}]" for index in range(epilogue.values)]
        for operand in epilogue.operands:
            if isinstance(operand, Tensor):
                value = _unpacked(f"operands[{len(loads)}]", operand.element)
                loads.append(self._load(operand, epilogue))
            elif operand.dtype == FLOAT32 and operand.item() not in (0, 1) and epilogue.has_scales:
                value = f"tl.full((1, 1), {self._item(Real(operand.item()))}, tl.float32)"
            else:
                value = _literal(operand)
            lines.append(f"r{len(lines)} = {value}")
        lines += _steps(epilogue.steps, len(lines), epilogue.approx)
        lines += [self._store(f"r{register}", tensor, epilogue) for register, tensor in epilogue.outputs]
        lines += [self._store_slice(f"r{r}", first, tensor, epilogue.frame) for r, first, tensor in epilogue.slices]
        if epilogue.passes:
            lines.append(f"return {_narrowed(f'r{epilogue.passes[0]}', epilogue.passes[1])}")
            self._item(Aligned(epilogue.frame.width))
        self._function(f"{name}_fetch(a, m, c, rows, columns)", [f"return ({', '.join(loads or ['rows'])},)"])
        self._function(f"{name}_finish(a, values, operands, m, c, rows, columns)", lines)

    def _load(self, tensor: Tensor, epilogue: Epilogue) -> str:
        rows, columns = self._offsets(tensor, epilogue.frame)
        terms = [f"({term})" for term in (rows, columns) if term] or ["tl.zeros((1, 1), tl.int32)"]
        masks = ["rows"] * bool(rows) + [self._column_mask(tensor, epilogue)] * bool(columns)
        address = " + ".join([self._item(tensor), *terms])
        return f"tl.load({address}, {' & '.join(masks) or None}{_eviction(tensor, epilogue)})"

    def _store(self, value: str, tensor: Tensor, epilogue: Epilogue) -> str:
        rows, columns = self._offsets(tensor, epilogue.frame)
        if tensor.padded_to:
            columns = "c"
            value = f"zeroed({value}, c < {self._item(Size(epilogue.frame.width))})"
        value = _narrowed(value, tensor.element)
        address = f"{self._item(Written(tensor))} + ({rows or '0 * m'}) + ({columns or '0 * c'})"
        mask = f"rows & {self._column_mask(tensor, epilogue)}"
        return f"tl.store({address}, {value}, {mask}{_eviction(tensor, epilogue)})"

    def _store_slice(self, value: str, first: int, tensor: Tensor, frame: Frame) -> str:
        frame = Frame(tensor.shape, frame.rows, frame.columns)
        rows, _ = self._offsets(tensor, frame)
        start, end = self._item(Aligned(first)), self._item(Aligned(first + frame.width))
        value = _narrowed(value, tensor.element)
        address = f"{self._item(Written(tensor))} + ({rows or '0 * m'}) + (c - {start})"
        return f"tl.store({address}, {value}, rows & columns & (c >= {start}) & (c < {end}))"

    def _column_mask(self, tensor: Tensor, epilogue: Epilogue) -> str:
        frame = epilogue.frame
        is_padded = tensor.padded_to and frame.by_channel and len(tensor.shape) == len(frame.shape)
        width = tensor.padded_to if is_padded else frame.width
        return "columns" if width >= epilogue.width else f"(columns & (c < {self._item(Aligned(width))}))"

    def _offsets(self, tensor: Tensor, frame: Frame) -> tuple[str, str]:
        rows, columns, sizes = _offsets(*frame.modes(tensor.layout), len(self.items))
        self.items += sizes
        return rows, columns

    def _item(self, item: Any) -> str:
        self.items.append(item)
        return f"a[{len(self.items) - 1}]"

    def _function(self, signature: str, lines: list[str]) -> None:
        self.source += "\n    ".join([f"\n@triton.jit\ndef {signature}:", *lines]) + "\n"


@functools.lru_cache(maxsize=1024)
def _offsets(rows: Modes, columns: Modes, first: int) -> tuple[str, str, tuple[Size, ...]]:
    """The offsets of a row and a column, and the sizes that they take as the items from `first` on."""
    sizes: list[Size] = []

    def item(size: int, aligned: bool = True) -> str:
        sizes.append(Aligned(size) if aligned else Size(size))
        return f"a[{first + len(sizes) - 1}]"

    def offset(index: str, modes: Modes) -> str:
        # What divides a mode's size tells only how far a run of neighbours goes, and rows seldom have those.
        terms, runs = [], index == "c" or any(mode.stride == 1 for mode in modes)
        for position, (size, stride) in enumerate(modes):
            if stride:
                inner = math.prod(mode.size for mode in modes[position + 1 :])
                term = index if inner == 1 else f"{index} // {item(inner, runs)}"
                term += f" % {item(size, runs)}" if position else ""
                terms.append(term if stride == 1 else f"{term} * {item(stride)}")
        return " + ".join(terms)

    return offset("m", rows), offset("c", columns), tuple(sizes)


def _eviction(tensor: Tensor, epilogue: Epilogue) -> str:
    streams = epilogue.streaming and tensor.nbytes >= epilogue.frame.height * epilogue.frame.width
    return ", eviction_policy='evict_first'" if streams else ""


def _unpacked(loaded: str, element: Element) -> str:
    if element.is_half:
        return f"widen({loaded})"
    return f"{loaded} != 0" if element is BOOL else loaded


def _narrowed(value: str, element: Element) -> str:
    return f"narrow({value}, {element.name!r})" if element.is_float else value


def _literal(number: Array) -> str:
    value = number.item()
    text = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full((1, 1), {text}, {register_type(number.dtype)})"


@functools.lru_cache(maxsize=512)
def _steps(steps: tuple[Step, ...], first: int, approx: bool) -> tuple[str, ...]:
    uses, lines = Counter(register for step in steps for register in step.operands), []
    added = {register for step in steps if step.op in (Map("add"), Map("sub")) for register in step.operands}
    for register, step in enumerate(steps, first):
        is_shared = step.op == Map("mul") and uses[register] > 1 and register in added
        lines.append(f"r{register} = {_step(step, approx, is_shared)}")
    return tuple(lines)


def _step(step: Step, approx: bool, is_shared: bool) -> str:
    operands = [f"r{register}" for register in step.operands]
    if isinstance(step.op, Dequantize):
        return f"decode({operands[0]}, {operands[2]}) * {operands[1]}"
    if isinstance(step.op, Cast) and step.op.dtype.name == FP8:
        return f"narrow({operands[0]}, 'fp8')"
    if isinstance(step.op, Saturate):
        return f"saturate({operands[0]}, {register_type(step.op.dtype)}, {', '.join(map(str, limits(step.op.dtype)))})"
    if isinstance(step.op, Cast):
        if step.op.dtype.kind == "b":
            return f"{operands[0]} != 0"
        converted = f"{operands[0]}.to({register_type(step.op.dtype)})"
        half = _HALVES.get(step.op.dtype.name)
        return f"widen(narrow({converted}, {half!r}))" if half else converted
    function = "rounded_mul" if is_shared else step.op.function
    if function in _OPERATORS:
        return " ".join([operands[0], _OPERATORS[function], *operands[1:]])
    if approx and hasattr(scalar, f"approx_{function}"):
        function = f"approx_{function}"
    return f"{'scalar' if hasattr(scalar, function) else 'tl'}.{function}({', '.join(operands)})"
