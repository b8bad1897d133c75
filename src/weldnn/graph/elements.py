"""The types of element that kernels store and multiply."""

import functools
from dataclasses import dataclass

import numpy as np

from weldnn.graph.types import BFLOAT16, FP8, Array, DType, Unsupported, dtype_named, is_bfloat16


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    dtype: DType
    """What holds it on the host."""
    stored_as: str
    """The type in memory, by Triton's name."""
    digits: int = 0
    """Of a float, the bits of its significand."""

    def __repr__(self) -> str:
        return self.name

    @property
    def for_callers(self) -> DType:
        """The type of an input or a result that is stored so."""
        return dtype_named(BFLOAT16) if self is BF16 else self.dtype

    @functools.cached_property
    def size(self) -> int:
        return self.dtype.itemsize

    @functools.cached_property
    def is_float(self) -> bool:
        return self.digits > 0

    @functools.cached_property
    def is_half(self) -> bool:
        return self.is_float and self.size == 2

    @functools.cached_property
    def is_quantized(self) -> bool:
        """Whether it is one of the 8-bit types that the tensor cores multiply."""
        return self.name in ("i8", "fp8")

    @functools.cached_property
    def vector(self) -> int:
        """What channels are padded to a multiple of, so that a load takes 16 bytes or more."""
        return 16 if self.is_quantized else 8

    @property
    def least_depth(self) -> int:
        """Of a product of tiles."""
        return 2 * self.vector

    @property
    def accumulator(self) -> "Element":
        """What kernels compute it in."""
        return FP32 if self.is_float else self

    def rounded(self, array: Array) -> Array:
        """The nearest values. Importing a bfloat16 for NumPy would add a second to start-up."""
        if self not in (TF32, BF16):
            with np.errstate(over="ignore"):
                return array.astype(self.dtype, copy=False)
        bits = np.where(np.isnan(array), np.nan, array).astype(np.float32).view(np.uint32)
        if self is TF32:
            return (bits + 0x1000 & 0xFFFFE000).view(np.float32)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16).view(self.dtype)


FP32 = Element("fp32", np.dtype(np.float32), "fp32", 24)
TF32 = Element("tf32", np.dtype(np.float32), "fp32", 11)
"""Float32 that is rounded as it is stored, since the tensor cores would truncate it."""
FP16 = Element("fp16", np.dtype(np.float16), "fp16", 11)
BF16 = Element("bf16", np.dtype("V2"), "bf16", 8)
BOOL = Element("bool", np.dtype(np.bool_), "u8")
_INTEGERS = [Element(name := f"{kind}{8 * n}", np.dtype(f"{kind}{n}"), name) for kind in "iu" for n in (1, 2, 4, 8)]

ELEMENTS = {element.name: element for element in (FP32, TF32, FP16, BF16, BOOL, *_INTEGERS)}
I32, I64 = ELEMENTS["i32"], ELEMENTS["i64"]


@functools.cache
def element_of(dtype: DType) -> Element:
    if dtype.name == FP8:
        return Element("fp8", dtype, "fp8e4nv", 4)
    if is_bfloat16(dtype):
        return BF16
    for element in ELEMENTS.values():
        if element.dtype == dtype:
            return element
    raise Unsupported(f"{dtype} is not supported on the GPU")


def index_element(count: int) -> Element:
    """The narrowest that numbers so many things."""
    return I32 if count < 1 << 31 else I64
