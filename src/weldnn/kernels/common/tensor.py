"""Tensors as kernels see them: views of storage that a plan will place."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from weldnn.graph.constant import Constant
from weldnn.graph.types import Array, DType, Shape, Unsupported
from weldnn.kernels.common.layout import Layout
from weldnn.plan.kernel import ELEMENT_BYTES
from weldnn.plan.plan import BufferKind

NUMPY_TYPES: dict[str, DType] = {
    "fp32": np.dtype(np.float32),
    "tf32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype("V2"),
    "bool": np.dtype(np.bool_),
    **{name: np.dtype(f"{name[0]}{size}") for name, size in ELEMENT_BYTES.items() if name[0] in "iu"},
}
"""The types of element. "tf32" is float32 rounded as it is stored, since the tensor cores would truncate it."""

FLOATS = ("fp32", "tf32", "fp16", "bf16")


def element_of(dtype: DType) -> str:
    for name, known in NUMPY_TYPES.items():
        if known == dtype:
            return name
    raise Unsupported(f"{dtype} is not supported on the GPU")


def stored_as(element: str) -> str:
    """The type in memory, by Triton's name."""
    return {"tf32": "fp32", "bool": "u8"}.get(element, element)


def size_of(element: str) -> int:
    return ELEMENT_BYTES[stored_as(element)]


def rounded(array: Array, element: str) -> Array:
    """The nearest values of a type of element. Importing a bfloat16 for NumPy would add a second to start-up."""
    if element not in ("tf32", "bf16"):
        with np.errstate(over="ignore"):
            return array.astype(NUMPY_TYPES[element], copy=False)
    bits = np.where(np.isnan(array), np.nan, array).astype(np.float32).view(np.uint32)
    if element == "tf32":
        return (bits + 0x1000 & 0xFFFFE000).view(np.float32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16).view(NUMPY_TYPES[element])


@dataclass(frozen=True)
class Packing:
    """A constant as it lies on the device: in this type and order of axes, with zeros up to the pitch."""

    constant: Constant
    element: str
    order: tuple[int, ...]
    pitch: int

    @property
    def key(self) -> str:
        return f"{self.constant.key} {self.element} {self.order} {self.pitch}"

    def array(self) -> Array:
        source = np.atleast_1d(self.constant.array.transpose(self.order))
        packed = np.zeros((*source.shape[:-1], max(source.shape[-1], self.pitch)), NUMPY_TYPES[self.element])
        packed[..., : source.shape[-1]] = rounded(source, self.element)
        return packed


@dataclass(eq=False)
class Storage:
    kind: BufferKind
    nbytes: int
    packing: Packing | None = None


@dataclass(eq=False)
class Contents:
    """What a tensor and its views share. Launches are ordered by this, since a concatenation's parts share storage."""

    parts: list[Contents] = field(default_factory=list)


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    element: str
    layout: Layout
    padded_to: int = 0
    """If not 0: the channels (axis 1) are innermost, and zeros follow them up to this many, to allow wide loads."""
    contents: Contents = field(default_factory=Contents, compare=False)

    @classmethod
    def allocate(
        cls, kind: BufferKind, element: str, shape: Shape, order: tuple[int, ...] | None = None, padded_to: int = 0
    ) -> Tensor:
        padded_to = padded_to if padded_to and padded_to > shape[1] else 0
        size = math.prod(shape) // shape[1] * padded_to if padded_to else math.prod(shape)
        return cls(Storage(kind, size * size_of(element)), element, Layout.dense(shape, order, padded_to), padded_to)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def width(self) -> int:
        """The channels that may be read."""
        return self.padded_to or self.shape[1]

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements."""
        sizes = (mode.size for modes in self.layout.axes for mode in modes if mode.stride)
        return math.prod(sizes) * size_of(self.element)

    def view(self, layout: Layout) -> Tensor:
        same_channels = len(layout.axes) > 1 and self.padded_to and layout.axes[1] == self.layout.axes[1] != ()
        return replace(self, layout=layout, padded_to=self.padded_to if same_channels else 0)
