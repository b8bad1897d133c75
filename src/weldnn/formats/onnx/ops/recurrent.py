"""RNN, GRU and LSTM, unrolled over the sequence. The inputs' share of every step is one matrix product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from weldnn.formats.onnx.ops.common import full, stack, unstack
from weldnn.formats.onnx.table import Floats, converts
from weldnn.graph.activations import hard_sigmoid, relu, sigmoid, softplus, tanh
from weldnn.graph.core import Value
from weldnn.graph.trace import Tracer
from weldnn.graph.types import require

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[Literal["Sigmoid", "Tanh", "Relu", "Softplus", "LeakyRelu", "HardSigmoid"], ...]
Activation = Callable[[Value], Value]


@dataclass
class Lane:
    """What the steps of one direction share."""

    index: int
    recurrence: Value
    """(gates × hidden, hidden)"""
    bias: Value | None
    """The recurrence's bias."""
    activations: list[Activation]
    clip: float | None

    def gate(self, which: int, x: Value) -> Value:
        if self.clip is not None:
            x = x.builder.activation(x, "clip", floor=-self.clip, ceiling=self.clip)
        return self.activations[which](x)

    def recur(self, h: Value, first: int = 0, end: int | None = None) -> Value:
        """The state's share of these gates."""
        b, size = h.builder, h.shape[1]
        weights, bias = (x and b.slice(x, 0, first * size, end and end * size) for x in (self.recurrence, self.bias))
        assert weights is not None
        return b.linear(h, weights, bias)


Cell = Callable[[Lane, Value, list[Value]], list[Value]]
"""The new states, from one step's share of the input and the old states. The first state is the step's output."""


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    alpha, beta, functions = iter(alphas), iter(betas), list[Activation]()
    plain: dict[str, Activation] = {"Sigmoid": sigmoid, "Tanh": tanh, "Relu": relu, "Softplus": softplus}
    for name in names:
        if name == "LeakyRelu":
            functions.append(functools.partial(relu, slope=next(alpha, 0.01)))
        elif name == "HardSigmoid":
            functions.append(functools.partial(hard_sigmoid, alpha=next(alpha, 0.2), beta=next(beta, 0.5)))
        else:
            functions.append(plain[name])
    return functions


@dataclass(frozen=True)
class Layer:
    """What the three kinds of layer have in common."""

    gates: int
    default_activations: tuple[str, ...]
    activations: tuple[str, ...]
    alphas: Floats
    betas: Floats
    clip: float | None
    direction: str
    hidden_size: int | None
    batch_first: bool

    def lanes(self, b: Tracer, r: Value, biases: Sequence[Value | None]) -> list[Lane]:
        each, count = len(self.default_activations), len(biases)
        functions = _activations(self.activations or self.default_activations * count, self.alphas, self.betas)
        require(len(functions) >= each * count, f"it takes {each} activations for each direction")
        weights = unstack(b, r, 0)
        return [Lane(i, weights[i], biases[i], functions[i * each :], self.clip) for i in range(count)]

    def run(self, b: Tracer, cell: Cell, inputs: Sequence[Value], optional: Sequence[Value | None]) -> list[Value]:
        (x, w, r), (bias, lengths, *initial) = inputs, optional
        require(x.rank == w.rank == r.rank == 3, "the input and the weights must have rank 3")
        require(self.clip is None or self.clip > 0, f"clip must be positive, not {self.clip}; leave it out for none")
        if self.batch_first:
            x, initial = b.transpose(x, (1, 0, 2)), [s and b.transpose(s, (1, 0, 2)) for s in initial]
        count, size = 1 + (self.direction == "bidirectional"), r.shape[2]
        require(self.hidden_size in (None, size), f"hidden_size is {self.hidden_size}, and R has {size} columns")
        require(x.shape[0] > 0, "the sequence is empty")
        require(r.shape == (count, self.gates * size, size), f"R must have shape {(count, self.gates * size, size)}")
        require(w.shape[:2] == r.shape[:2], f"W must have shape {(*r.shape[:2], x.shape[2])}")
        halves = [b.split(row, 2, 0) for row in unstack(b, bias, 0)] if bias else [(None, None)] * count
        starts = [unstack(b, state or full(b, (count, x.shape[1], size), 0, x.dtype), 0) for state in initial]
        if lengths and lengths.constant:
            known = b.known(lengths)
            require(((known >= 0) & (known <= x.shape[0])).all(), f"sequence_lens must be from 0 to {x.shape[0]}")
            lengths = None if (known == x.shape[0]).all() else lengths
        results = []
        for lane, weights, half in zip(self.lanes(b, r, [h[1] for h in halves]), unstack(b, w, 0), halves, strict=True):
            steps = list(enumerate(unstack(b, b.linear(x, weights, half[0]), 0)))
            order = steps[::-1] if self.direction == "reverse" or lane.index else steps
            results.append(_unroll(b, functools.partial(cell, lane), order, [s[lane.index] for s in starts], lengths))
        y, *last = (stack(b, parts, int(i == 0)) for i, parts in enumerate(zip(*results, strict=True)))
        if self.batch_first:
            return [b.transpose(y, (2, 0, 1, 3)), *(b.transpose(state, (1, 0, 2)) for state in last)]
        return [y, *last]


def _unroll(
    b: Tracer,
    step: Callable[[Value, list[Value]], list[Value]],
    shares: list[tuple[int, Value]],
    states: list[Value],
    lengths: Value | None,
) -> list[Value]:
    """Every step's output, then the last states. Past its length, a sequence keeps its states and gives zeros."""
    outputs = {}
    if lengths is not None:  # As in onnxruntime, an empty sequence ends with zeros, not with its first states.
        lengths = b.reshape(lengths, (states[0].shape[0], 1))
        states = [b.map("where", lengths > 0, state, 0) for state in states]
    for time, share in shares:
        new = step(share, states)
        if lengths is None:
            outputs[time], states = new[0], new
        else:
            running = lengths > time
            outputs[time] = b.map("where", running, new[0], 0)
            states = [b.map("where", running, *pair) for pair in zip(new, states, strict=True)]
    return [stack(b, [outputs[time] for time in sorted(outputs)], 0), *states]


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
    def cell(lane: Lane, share: Value, states: list[Value]) -> list[Value]:
        return [lane.gate(0, lane.recur(states[0]) + share)]

    layer = Layer(1, ("Tanh",), activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout)
    return layer.run(b, cell, (x, w, r), (bias, lengths, initial_h))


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
    def cell(lane: Lane, share: Value, states: list[Value]) -> list[Value]:
        h, given = states[0], b.split(share, 3)
        recurred = b.split(lane.recur(h), 3) if linear_before_reset else b.split(lane.recur(h, 0, 2), 2)
        update, reset = (lane.gate(0, given[i] + recurred[i]) for i in range(2))
        candidate = lane.gate(1, given[2] + (reset * recurred[2] if linear_before_reset else lane.recur(reset * h, 2)))
        return [(1 - update) * candidate + update * h]

    usual = "Sigmoid", "Tanh"
    layer = Layer(3, usual, activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout)
    return layer.run(b, cell, (x, w, r), (bias, lengths, initial_h))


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
    def cell(lane: Lane, share: Value, states: list[Value]) -> list[Value]:
        h, c = states
        sums = b.split(lane.recur(h) + share, 4)  # Input, output, forget, cell.
        peeps = b.split(unstack(b, peepholes, 0)[lane.index], 3, 0) if peepholes else ()

        def gate(which: int, memory: Value) -> Value:
            return lane.gate(0, sums[which] + peeps[which] * memory if peeps else sums[which])

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * lane.gate(1, sums[3])
        return [gate(1, c) * lane.activations[2](c), c]

    usual = "Sigmoid", "Tanh", "Tanh"
    layer = Layer(4, usual, activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout)
    return layer.run(b, cell, (x, w, r), (bias, lengths, initial_h, initial_c))
