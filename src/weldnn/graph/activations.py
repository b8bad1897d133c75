"""Activations, each written once in scalar functions. Any of them fuses into any producer."""

import math
from collections.abc import Callable

from weldnn.graph.core import Value

ACTIVATIONS: dict[str, Callable[..., Value]] = {}


def _activation(function: Callable[..., Value]) -> Callable[..., Value]:
    ACTIVATIONS[function.__name__] = function
    return function


@_activation
def identity(x: Value) -> Value:
    return x


@_activation
def relu(x: Value, slope: float = 0.0) -> Value:
    if slope == 0:
        return x.builder.map("max", x, 0)
    if 0 < slope < 1:
        return x.builder.map("max", x, x * slope)
    return x.builder.map("where", x < 0, x * slope, x)


@_activation
def clip(x: Value, floor: float = 0.0, ceiling: float = 6.0) -> Value:
    return x.builder.map("min", x.builder.map("max", x, floor), ceiling)


@_activation
def power(x: Value, exponent: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Value:
    x = x if scale == 1 else x * scale
    x = x if shift == 0 else x + shift
    return x if exponent == 1 else x.builder.map("pow", x, exponent)


def _function(name: str) -> Callable[..., Value]:
    return ACTIVATIONS.setdefault(name, lambda x: x.builder.map(name, x))


tanh, sigmoid, swish, mish, softplus = map(_function, ("tanh", "sigmoid", "swish", "mish", "softplus"))


@_activation
def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0.0, 1.0)


@_activation
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


@_activation
def elu(x: Value, alpha: float = 1.0) -> Value:
    return x.builder.map("where", x < 0, (x.builder.map("exp", x) - 1) * alpha, x)


@_activation
def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (1 + x.builder.map("erf", x * math.sqrt(0.5)))
