"""RNN, GRU and LSTM. The inputs' share of every step and direction is one matrix product."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from weldnn.formats.onnx.ops.common import broadcast_to, widened
from weldnn.formats.onnx.table import Floats, converts
from weldnn.graph.core import Value
from weldnn.graph.ops.recurrent import GATES, Activation, Recurrent, bad_lengths
from weldnn.graph.trace import Tracer
from weldnn.graph.types import require

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[Literal["Sigmoid", "Tanh", "Relu", "Softplus", "LeakyRelu", "HardSigmoid"], ...]

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL = {"rnn": ("Tanh",), "gru": ("Sigmoid", "Tanh"), "lstm": ("Sigmoid", "Tanh", "Tanh")}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    alpha, beta = iter(alphas), iter(betas)
    for name in names:
        if name == "LeakyRelu":
            yield "leaky_relu", next(alpha, 0.01), 0.0
        elif name == "HardSigmoid":
            yield "hard_sigmoid", next(alpha, 0.2), next(beta, 0.5)
        else:
            yield name.lower(), 0.0, 0.0


def _loop(cell: str, direction: str, names: Names, alphas: Floats, betas: Floats, clip: float | None) -> Recurrent:
    require(clip is None or clip > 0, f"clip must be positive, not {clip}; leave it out for none")
    each, count = len(_USUAL[cell]), len(_BACKWARD[direction])
    functions = tuple(_activations(names or _USUAL[cell] * count, alphas, betas))
    require(len(functions) >= each * count, f"it takes {each} activations for each direction")
    return Recurrent(cell, _BACKWARD[direction], tuple(functions[i * each :][:each] for i in range(count)), clip=clip)


def _biases(b: Tracer, op: Recurrent, bias: Value) -> tuple[Value, Value | None]:
    """The sum of the input's and the state's biases, and the part of the latter that a reset gate multiplies."""
    of_input, of_state = b.split(widened(b, bias), 2)
    if not op.linear_before_reset:
        return of_input + of_state, None
    size = of_state.shape[1] // 3
    gates, candidate = b.split(of_state, (2 * size, size))
    return of_input + b.pad(gates, [(0, 0), (0, size)]), candidate


def _layer(
    b: Tracer,
    op: Recurrent,
    hidden_size: int | None,
    batch_first: bool,
    inputs: tuple[Value, Value, Value],
    bias: Value | None,
    **optional: Value | None,
) -> list[Value]:
    x, w, r = inputs
    require(x.rank == w.rank == r.rank == 3, "the input and the weights must have rank 3")
    require(x.dtype == w.dtype == r.dtype, "the input and the weights must have one type")

    def swapped(value: Value) -> Value:
        return b.transpose(value, (1, 0, 2)) if batch_first else value

    x = swapped(x)
    (steps, batch, depth), count, size = x.shape, len(op.backward), r.shape[2]
    width = GATES[op.cell] * size
    require(hidden_size in (None, size), f"hidden_size is {hidden_size}, and R has {size} columns")
    require(steps > 0, "the sequence is empty")
    require(r.shape == (count, width, size), f"R must have shape {(count, width, size)}")
    require(w.shape == (count, width, depth), f"W must have shape {(count, width, depth)}")
    shares = widened(b, b.linear(x, b.flatten(w, 0, 1)))
    if bias:
        require(bias.shape == (count, 2 * width), f"B must have shape {(count, 2 * width)}")
        summed, optional["reset_bias"] = _biases(b, op, bias)
        shares += b.flatten(summed, 0)
    for name in "initial_h", "initial_c":
        if state := optional.get(name):
            optional[name] = broadcast_to(b, swapped(state), (count, batch, size))
    if lengths := optional["lengths"]:
        optional["lengths"] = b.reshape(lengths, [batch])
        if lengths.constant:
            known = b.known(lengths)
            require(((known >= 0) & (known <= steps)).all(), bad_lengths(steps))
            if (known == steps).all():
                del optional["lengths"]
    given = {name: value for name, value in optional.items() if value}
    operands = b.transpose(r, (0, 2, 1)), b.reshape(shares, (steps, batch, count, width)), *given.values()
    y, *last = b.apply_many(replace(op, optional=tuple(given)), operands, 3 if op.cell == "lstm" else 2)
    return [b.transpose(y, (1, 0, 2, 3) if batch_first else (0, 2, 1, 3)), *map(swapped, last)]


@converts("RNN", outputs=2)
def rnn(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> list[Value]:
    op = _loop("rnn", direction, activations, activation_alpha, activation_beta, clip)
    return _layer(b, op, hidden_size, layout, (x, w, r), bias, lengths=lengths, initial_h=initial_h)


@converts("GRU", outputs=2)
def gru(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    linear_before_reset: int = 0,
) -> list[Value]:
    op = _loop("gru", direction, activations, activation_alpha, activation_beta, clip)
    op = replace(op, linear_before_reset=bool(linear_before_reset))
    return _layer(b, op, hidden_size, layout, (x, w, r), bias, lengths=lengths, initial_h=initial_h)


@converts("LSTM", outputs=3)
def lstm(
    b: Tracer,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Names = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
) -> list[Value]:
    op = _loop("lstm", direction, activations, activation_alpha, activation_beta, clip)
    optional = {"lengths": lengths, "initial_h": initial_h, "initial_c": initial_c, "peepholes": peepholes}
    return _layer(b, replace(op, input_forget=input_forget), hidden_size, layout, (x, w, r), bias, **optional)
