"""The functions of `graph/scalar.py`, under the same names, but for operators and those that Triton has.

Floats are float32 here, or float64 between two casts. An `approx_` twin stands in for a function when half precision
was asked for, and every result of its launch is stored in it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from weldnn.kernels.common import intrinsics

ONLY_FLOAT32 = frozenset({"atan", "erf", "tanh", "sigmoid", "softplus", "swish", "mish"})
"""These are approximations, which would not give float64 its digits."""


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:
        return a / b
    elif a.dtype.is_floating():
        return tl.math.div_rn(a, b)  # Exact quotients must come out exact: `floor` often follows.
    else:
        return tl.where(b == 0, b, a // tl.where(b == 0, b + 1, b))


@triton.jit
def rounded_mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For a product that is used twice. Fused into one sum and not the other, it would differ from itself."""
    if intrinsics.arch() > 0 and a.dtype.is_floating():
        return libdevice.mul_rn(a, b)
    else:
        return a * b


@triton.jit
def pow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, tl.exp2(b * tl.log2(tl.abs(a))))
    whole = tl.floor(b) == b
    odd = whole & (tl.floor(b * 0.5) != b * 0.5)
    size = tl.where(whole & (tl.abs(a) == tl.floor(tl.abs(a))) & (b > 0), round(size), size)
    if a.dtype == tl.float64:  # A cast to integers often follows, so the root of 9 must not be just below 3.
        size = tl.where(tl.abs(size - round(size)) < size * 1e-14, round(size), size)
    signed = tl.where(odd & (a.to(tl.float32).to(tl.int32, bitcast=True) < 0), -1.0 * size, size)
    return tl.where((a < 0) & (a > float("-inf")) & ~whole, float("nan"), signed)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if intrinsics.arch() == 0:
        return a % b
    else:
        return libdevice.fmod(a, b)  # `%` compiles to `a - trunc(a / b) * b`, which is wrong if the quotient rounds.


@triton.jit
def max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    """Ties go to the even neighbour."""
    if intrinsics.arch() == 0:
        below = tl.floor(x)
        rest = x - below
        return tl.where((rest > 0.5) | ((rest == 0.5) & (tl.floor(below * 0.5) != below * 0.5)), below + 1.0, below)
    else:
        return libdevice.rint(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """Halves the angle twice, which leaves a tangent small enough for the series."""
    flipped = tl.abs(x) > 1.0
    t = tl.where(flipped, 1.0 / x, x)
    for _ in tl.static_range(2):
        t = t / (1.0 + tl.sqrt_rn(1.0 + t * t))
    square = t * t
    angle = 4.0 * t * (1.0 + square * (-1 / 3 + square * (1 / 5 + square * (-1 / 7 + square * (1 / 9)))))
    return tl.where(flipped, tl.where(x < 0, -1.5707963267948966, 1.5707963267948966) - angle, angle)


@triton.jit
def approx_erf(x: tl.tensor) -> tl.tensor:
    """The polynomial is a minimax fit, which is off by at most 4e-5."""
    square = tl.minimum(x * x, 16.0)
    return intrinsics.approx_tanh(x * (1.12814335 + square * (0.10408126 - 0.00178651 * square)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    far = 1.0 - 2.0 * intrinsics.quick_reciprocal(intrinsics.quick_exp(2.0 * x) + 1.0)
    return tl.where(square < 0.09, series, far)


@triton.jit
def approx_tanh(x: tl.tensor) -> tl.tensor:
    return intrinsics.approx_tanh(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return intrinsics.quick_reciprocal(1.0 + intrinsics.quick_exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = intrinsics.quick_exp(-tl.abs(x))
    rounded = 1.0 + small
    return max(x, 0.0) + tl.where(rounded == 1.0, small, tl.log(rounded) * small / (rounded - 1.0))


@triton.jit
def swish(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def approx_swish(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return half + half * intrinsics.approx_tanh(half)


@triton.jit
def mish(x: tl.tensor) -> tl.tensor:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2)."""
    e = intrinsics.quick_exp(tl.minimum(x, 20.0))
    n = e * (e + 2.0)
    return x * (n * intrinsics.quick_reciprocal(n + 2.0))


@triton.jit
def approx_mish(x: tl.tensor) -> tl.tensor:
    e = intrinsics.quick_exp(x)
    return x + x * intrinsics.quick_reciprocal(e * (e * -0.5 - 1.0) - 1.0)


@triton.jit
def bit_not(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.int1:
        return x == 0
    else:
        return x ^ (tl.zeros_like(x) - 1)
