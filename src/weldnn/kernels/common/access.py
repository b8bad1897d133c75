"""How kernels read operands of any layout and apply epilogues.

A kernel works on a two-dimensional tile: row indices `m` of shape (rows, 1) and column indices `c` of shape
(1, columns), with a mask for each. A `Frame` says which axes those count through. From it `codegen` writes the
functions that `read`, `fetch` and `finish` call.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import triton
import triton.language as tl

from weldnn.graph.elements import Element
from weldnn.graph.ops.fused import Step
from weldnn.graph.ops.quantize import Dequantize, Saturate
from weldnn.graph.types import FLOAT32, Array, Shape
from weldnn.kernels.common.layout import Layout, Modes
from weldnn.kernels.common.tensor import Tensor

_SIMPLE = "add", "sub", "mul", "max", "min", "less", "where"


@dataclass(frozen=True)
class Frame:
    shape: Shape
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    split: Shape | None = None
    """If given, tensors are reshaped to this, and the rows and columns name its axes."""
    height: int = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        size = (self.split or self.shape).__getitem__
        object.__setattr__(self, "height", math.prod(map(size, self.rows)))
        object.__setattr__(self, "width", math.prod(map(size, self.columns)))

    @classmethod
    def of(cls, shape: Shape, order: tuple[int, ...]) -> Frame:
        """The innermost axis as columns, and the others as rows."""
        return cls(shape, order[:-1], order[-1:])

    @property
    def by_channel(self) -> bool:
        """Whether the columns are the channels, so that a tile can cover a tensor's padding."""
        return self.columns == (1,) and self.split is None

    def modes(self, layout: Layout) -> tuple[Modes, Modes]:
        return _modes(layout, self.shape, self.split, self.rows, self.columns)


@functools.lru_cache(maxsize=1024)
def _modes(layout: Layout, shape: Shape, split: Shape | None, rows: Shape, columns: Shape) -> tuple[Modes, Modes]:
    whole = layout.broadcast(shape)
    parts = whole.reshape(split) if split else whole
    assert parts is not None
    return parts.modes(rows), parts.modes(columns)


@dataclass(frozen=True)
class Reader:
    """An argument for `read`."""

    tensor: Tensor
    frame: Frame
    again: bool = False
    """Whether it is soon read again, and so is the last to leave the L2 cache."""


@dataclass(frozen=True)
class Epilogue:
    """An argument for `store`, or for `fetch` and `finish`: steps on a kernel's values, and where results go."""

    frame: Frame
    values: int
    """How many the kernel gives. Registers are numbered through those, the operands and the steps' results."""
    operands: tuple[Tensor | Array, ...]
    """An array is one number, which is compiled in."""
    steps: tuple[Step, ...]
    outputs: tuple[tuple[int, Tensor], ...]
    """A register and where it goes."""
    streaming: bool = False
    """Whether tensors of the frame's shape, once read or written, are the first to leave the L2 cache."""
    approx: bool = False
    """Whether quicker functions, good to half precision, may stand in for the accurate ones."""
    slices: tuple[tuple[int, int, Tensor], ...] = ()
    """A register, one of its columns, and where the columns from that one on go too, side by side."""
    passes: tuple[int, Element] | None = None
    """A register that `pass_on` gives to the kernel, and in what type. The argument then ends in the frame's width."""

    @property
    def width(self) -> int:
        """The columns that the kernel must cover: padding is filled with zeros."""
        return max([self.frame.width, *[tensor.padded_to for _, tensor in self.outputs]])

    @property
    def residuals(self) -> tuple[int, ...]:
        """The bytes in an element of each operand that varies along both the rows and the columns."""
        tensors = [x for x in self.operands if isinstance(x, Tensor) and x.layout.distinct > self.frame.width]
        varies = ([any(mode.stride for mode in modes) for modes in self.frame.modes(x.layout)] for x in tensors)
        return tuple(x.element.size for x, along in zip(tensors, varies, strict=True) if all(along))

    @property
    def by_column(self) -> int:
        """How many other operands it loads."""
        return sum([isinstance(x, Tensor) for x in self.operands]) - len(self.residuals)

    @property
    def varies_by_row(self) -> bool:
        """Whether any operand does."""
        tensors = [x for x in self.operands if isinstance(x, Tensor)]
        return any(mode.stride for x in tensors for mode in self.frame.modes(x.layout)[0])

    @property
    def effort(self) -> int:
        """Its instructions for each result, roughly."""
        return sum([1 if getattr(step.op, "function", "add") in _SIMPLE else 7 for step in self.steps])

    @property
    def stored(self) -> list[Tensor]:
        return [tensor for _, tensor in self.outputs] + [tensor for _, _, tensor in self.slices]

    @property
    def has_scales(self) -> bool:
        """Whether it quantises, dequantises, or has a learnt scale and shift, which have many digits.

        Its numbers are then passed at launch, so that layers share kernels.
        """
        numbers = {x.item() for x in self.operands if not isinstance(x, Tensor) and x.dtype == FLOAT32}
        learnt = sum(not math.isclose(x, float(f"{x:.5g}"), rel_tol=1e-7) for x in numbers)
        return learnt > 1 or any(isinstance(step.op, Saturate | Dequantize) for step in self.steps)

    @property
    def scatters(self) -> bool:
        """Whether neighbouring columns are stored apart, so that a thread may hold an address for each value."""
        columns = (self.frame.modes(tensor.layout)[1] for _, tensor in self.outputs)
        return any(modes and modes[-1].stride != 1 for modes in columns)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self.outputs] + [x for x in self.operands if isinstance(x, Tensor)]


@triton.jit
def read(reader: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A whole tile as it is stored, with zeros where masked."""
    return reader[0](reader, m, c, rows, columns)


@triton.jit
def filled(pointer: tl.tensor, VALUE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """A tile of one value, in the type that a tensor's elements are computed in. A reader's pointer is its item 1."""
    return tl.full((BM, BN), VALUE, tl.float32 if pointer.dtype.element_ty.is_floating() else pointer.dtype.element_ty)


@triton.jit
def fetch(out: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Loads an epilogue's operands."""
    return out[0](out, m, c, rows, columns)


@triton.jit
def finish(
    out: tl.tuple, values: tl.tuple, operands: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    """Applies an epilogue to the kernel's values, floats being float32, and stores the results."""
    out[1](out, values, operands, m, c, rows, columns)


@triton.jit
def pass_on(
    out: tl.tuple, values: tl.tuple, operands: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """As `finish`, and gives the register that the epilogue `passes`, as a whole tile."""
    return tl.broadcast_to(out[1](out, values, operands, m, c, rows, columns), (m + c).shape)


@triton.jit
def store(out: tl.tuple, values: tl.tuple, m: tl.tensor, c: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    out[1](out, values, out[0](out, m, c, rows, columns), m, c, rows, columns)


@triton.jit
def oriented(indices: tl.tensor, ACROSS: tl.constexpr) -> tl.tensor:
    """An epilogue also takes a transposed tile, with `m` across it. Transposing sums costs a pass through memory."""
    return indices[None, :] if ACROSS else indices[:, None]


@triton.jit
def tile(index: tl.tensor, height: int, width: int, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """`m`, `c` and their masks for a program's tile, with the columns counting fastest."""
    across = (width + BN - 1) // BN
    m = (index // across * BM + tl.arange(0, BM))[:, None]
    c = (index % across * BN + tl.arange(0, BN))[None, :]
    return m, c, m < height, c < width
