"""Darknet's activations by name, each with the type of layer that OpenCV lists it as."""

from collections.abc import Callable
from functools import partial

from weldnn.graph import activations as common
from weldnn.graph.core import Value

NORMALIZATION_EPS = 1e-4
"""What Darknet adds to a sum before it divides by it."""


def _selu(x: Value) -> Value:
    return common.elu(x, 1.6732) * 1.0507


def _hard_mish(x: Value) -> Value:
    return x * common.clip(x * 0.5 + 1, 0.0, 1.0)


def _plse(x: Value) -> Value:
    where = partial(x.builder.map, "where")
    return where(x < -4, (x + 4) * 0.01, where(x > 4, (x - 4) * 0.01 + 1, x * 0.125 + 0.5))


def _lhtan(x: Value) -> Value:
    inside = common.clip(x, 0.0, 1.0)
    return inside + (x - inside) * 0.001


def _stair(x: Value) -> Value:
    step = x.builder.map("floor", x * 0.5)
    return step + common.relu(x - step * 2 - 1)


def _normalize_channels(x: Value) -> Value:
    positive = common.relu(x)
    return positive / (x.builder.reduce(positive, "sum", [1]) + NORMALIZATION_EPS)


def _softmax_channels(x: Value, shifted: bool = False) -> Value:
    powers = x.builder.map("exp", x - x.builder.reduce(x, "max", [1]) if shifted else x)
    return powers / (x.builder.reduce(powers, "sum", [1]) + NORMALIZATION_EPS)


ACTIVATIONS: dict[str, tuple[str, Callable[[Value], Value]]] = {
    "linear": ("Identity", common.identity),
    "leaky": ("ReLU", partial(common.relu, slope=0.1)),
    "revleaky": ("ReLU", partial(common.relu, slope=0.1)),
    "relie": ("ReLU", partial(common.relu, slope=0.01)),
    "relu": ("ReLU", common.relu),
    "relu6": ("ReLU6", common.clip),
    "logistic": ("Sigmoid", common.sigmoid),
    "tanh": ("TanH", common.tanh),
    "swish": ("Swish", common.swish),
    "mish": ("Mish", common.mish),
    "elu": ("ELU", common.elu),
    "selu": ("Selu", _selu),
    "gelu": ("GeluApproximation", partial(common.gelu, approximate=True)),
    "hardtan": ("ReLU6", partial(common.clip, floor=-1.0, ceiling=1.0)),
    "hard_mish": ("Activation", _hard_mish),
    "loggy": ("Activation", lambda x: common.tanh(x * 0.5)),
    "ramp": ("Activation", lambda x: common.relu(x) + x * 0.1),
    "plse": ("Activation", _plse),
    "lhtan": ("Activation", _lhtan),
    "stair": ("Activation", _stair),
    "normalize_channels": ("Activation", _normalize_channels),
    "normalize_channels_softmax": ("Activation", _softmax_channels),
    "normalize_channels_softmax_maxval": ("Activation", partial(_softmax_channels, shifted=True)),
}
