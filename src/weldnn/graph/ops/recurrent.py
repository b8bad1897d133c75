"""The loop over time of RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.graph.op import Primitive
from weldnn.graph.scalar import FUNCTIONS
from weldnn.graph.types import Array, TensorType, require

GATES = {"rnn": 1, "gru": 3, "lstm": 4}
"""A GRU's are update, reset and candidate. An LSTM's are input, output, forget and cell."""

ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "sigmoid": lambda x, alpha, beta: FUNCTIONS["sigmoid"].reference(x),
    "tanh": lambda x, alpha, beta: np.tanh(x),
    "relu": lambda x, alpha, beta: np.maximum(x, 0),
    "softplus": lambda x, alpha, beta: FUNCTIONS["softplus"].reference(x),
    "leaky_relu": lambda x, alpha, beta: np.where(x < 0, x * alpha, x),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
}

Activation = tuple[str, float, float]
"""A name in `ACTIVATIONS`, with its alpha and beta."""


def bad_lengths(steps: int) -> str:
    return f"sequence_lens must be from 0 to {steps}"


@dataclass(frozen=True)
class Recurrent(Primitive):
    """Weights (directions, hidden, gates × hidden), and the inputs' shares (steps, batch, directions, gates × hidden).

    It gives every step's output (steps, batch, directions, hidden), the last h and, of an LSTM, the last c. Past its
    length a sequence keeps its states and gives zeros. As in onnxruntime, an empty one ends with states of zero.
    """

    cell: str
    backward: tuple[bool, ...]
    """For each direction, whether it starts at the end."""
    activations: tuple[tuple[Activation, ...], ...]
    """For each direction: that of the gates, of the candidate, and of an LSTM's c on its way out."""
    optional: tuple[str, ...] = ()
    """The further inputs: "lengths", "initial_h", "initial_c", "peepholes", and "reset_bias" for a GRU's candidate."""
    clip: float | None = None
    linear_before_reset: bool = False
    input_forget: bool = False

    exact_inputs = (1, 2, 3, 4, 5)

    def infer(self, weights: TensorType, shares: TensorType, *optional: TensorType) -> tuple[TensorType, ...]:
        (steps, batch, *_), count, hidden = shares.shape, len(self.backward), weights.shape[1]
        state, width = (count, batch, hidden), GATES[self.cell] * hidden
        expected = {"weights": (count, hidden, width), "shares": (steps, batch, count, width), "lengths": (batch,)}
        expected |= {"initial_h": state, "initial_c": state, "peepholes": (count, 3 * hidden)}
        expected["reset_bias"] = count, hidden
        for name, type in zip(("weights", "shares", *self.optional), (weights, shares, *optional), strict=True):
            require(type.shape == expected[name], f"{name} must have shape {expected[name]}, not {type.shape}")
            require(type.dtype.kind in ("iu" if name == "lengths" else "f"), f"{name} cannot have type {type.dtype}")
        last = (weights.with_shape(state),) * (2 if self.cell == "lstm" else 1)
        return weights.with_shape((steps, batch, count, hidden)), *last

    def reference(self, weights: Array, shares: Array, *optional: Array) -> tuple[Array, ...]:
        given, (steps, batch, count, _) = dict(zip(self.optional, optional, strict=True)), shares.shape
        lengths = given.pop("lengths", np.full(batch, steps))[:, None]
        require(((lengths >= 0) & (lengths <= steps)).all(), bad_lengths(steps))
        y = np.zeros((steps, batch, count, weights.shape[1]), shares.dtype)
        last = np.zeros((2, count, *y[0, :, 0].shape), shares.dtype)
        for index, backward in enumerate(self.backward):
            own, states = {name: array[index] for name, array in given.items()}, last[:, index]
            for state, name in zip(states, ("initial_h", "initial_c"), strict=True):
                state[...] = np.where(lengths > 0, own.get(name, 0), 0)
            for time in range(steps)[:: -1 if backward else 1]:
                new = self._step(self.activations[index], weights[index], shares[time, :, index], states, own)
                np.copyto(states, new, where=time < lengths)
                y[time, :, index] = np.where(time < lengths, new[0], 0)
        return y, *last[: 2 if self.cell == "lstm" else 1]

    def _step(
        self, activations: Sequence[Activation], weights: Array, share: Array, states: Array, given: dict[str, Any]
    ) -> tuple[Array, Array]:
        def activated(which: int, x: Array) -> Array:
            name, alpha, beta = activations[which]
            clipped = x if self.clip is None or which == 2 else np.clip(x, -self.clip, self.clip)
            return ACTIVATIONS[name](clipped, alpha, beta)

        (h, c), hidden = states, len(weights)
        if self.cell == "rnn":
            return activated(0, share + h @ weights), c
        if self.cell == "gru":
            gates, rest = slice(2 * hidden), slice(2 * hidden, None)
            update, reset = np.split(activated(0, share[:, gates] + h @ weights[:, gates]), 2, 1)
            if self.linear_before_reset:
                recurred = reset * (h @ weights[:, rest] + given.get("reset_bias", 0))
            else:
                recurred = (reset * h) @ weights[:, rest]
            return (1 - update) * activated(1, share[:, rest] + recurred) + update * h, c
        sums = np.split(share + h @ weights, 4, 1)

        def gate(which: int, memory: Array) -> Array:
            peeped = given["peepholes"].reshape(3, hidden)[which] * memory if "peepholes" in given else 0
            return activated(0, sums[which] + peeped)

        admit = gate(0, c)
        c = (1 - admit if self.input_forget else gate(2, c)) * c + admit * activated(1, sums[3])
        return gate(1, c) * activated(2, c), c

    def __str__(self) -> str:
        return f"{self.cell} {' and '.join('backward' if backward else 'forward' for backward in self.backward)}"
