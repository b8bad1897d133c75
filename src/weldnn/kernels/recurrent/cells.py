"""A recurrent layer's loop over time. A program takes one direction of a few sequences, and waits for no other.

It keeps their states in float32 scratch memory, twice over: a step reads one copy and writes the other, a tile of
hidden units at a time, and then the program's threads meet at a barrier. The weights stream from the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton
import triton.language as tl

from weldnn.graph.elements import FP32, Element
from weldnn.graph.ops.recurrent import ACTIVATIONS, GATES, Recurrent, bad_lengths
from weldnn.kernels.common import scalar
from weldnn.kernels.common.call import Call, Fault, Scratch, Size, Target, Task, Written, cdiv, power_of_two
from weldnn.kernels.common.intrinsics import begin, dot, narrow, release, spend_registers, widen
from weldnn.kernels.common.tensor import Tensor

SIGMOID, TANH, RELU, SOFTPLUS, LEAKY_RELU, _ = map(tl.constexpr, range(len(ACTIVATIONS)))

_SEQUENCES = 16
"""For each program: the fewest rows that a product may have."""
_PLANES = 5
"""Of a program's scratch memory: h and c twice, and a GRU's h after its reset gate."""


class Config(NamedTuple):
    columns: int
    depth: int
    warps: int
    stages: int


class Function(NamedTuple):
    kind: int
    alpha: float
    beta: float
    clip: float
    """0 for none."""


class Sizes(NamedTuple):
    hidden: int
    depth: int
    """The hidden size with the weights' padding."""
    pitch: int
    """The hidden size in whole tiles, as the states have it. Their padding is zero."""
    end: Size
    """The depth again. Given a constant, the assembler unrolls the loop over it, keeps every address, and spills."""


@triton.jit
def _apply(function: tl.tuple, x: tl.tensor) -> tl.tensor:
    if function.clip > 0:
        x = scalar.min(scalar.max(x, -function.clip), function.clip)
    if function.kind == SIGMOID:
        return scalar.sigmoid(x)
    elif function.kind == TANH:
        return scalar.tanh(x)
    elif function.kind == RELU:
        return scalar.max(x, 0.0)
    elif function.kind == SOFTPLUS:
        return scalar.softplus(x)
    elif function.kind == LEAKY_RELU:
        return tl.where(x < 0, x * function.alpha, x)
    else:
        return scalar.min(scalar.max(x * function.alpha + function.beta, 0.0), 1.0)


@triton.jit
def _activated(functions: tl.tuple, direction: tl.tensor, x: tl.tensor) -> tl.tensor:
    """There are two functions if the directions differ."""
    y = _apply(functions[0], x)
    if len(functions) > 1:
        y = tl.where(direction == 0, y, _apply(functions[1], x))
    return y


@triton.jit
def _recur(
    totals: tl.tuple,
    state: tl.tensor,
    weights: tl.tensor,
    n: tl.tensor,
    sizes: tl.tuple,
    BK: tl.constexpr,
    ELEMENT: tl.constexpr,
) -> tl.tuple:
    """Adds a state's share of consecutive gates to units `n` of each. `state` points to each sequence's row."""
    offsets = n * sizes.depth + tl.arange(0, BK)[:, None]
    for first in range(0, sizes.end, BK):
        k = first + tl.arange(0, BK)
        h = narrow(tl.load(state + k[None, :]), ELEMENT)
        updated: tl.tuple = ()
        for gate in tl.static_range(len(totals)):
            cells = weights + (gate * sizes.hidden * sizes.depth + first) + offsets
            if sizes.hidden == sizes.pitch:
                w = tl.load(cells)
            else:
                w = tl.load(cells, (n < sizes.hidden) & (k[:, None] < sizes.depth), 0.0)
            updated = updated + (dot(h, w, totals[gate], ELEMENT),)
        totals = updated
    return totals


@triton.jit
def _start(initial: tl.tensor, cells: tl.tensor, live: tl.tensor) -> tl.tensor:
    if initial is None:
        return tl.zeros(cells.shape, tl.float32)
    else:
        return widen(tl.load(initial + cells, live, 0.0))


@triton.jit
def recurrent(
    schedule: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    lengths: tl.tensor,
    initial_h: tl.tensor,
    initial_c: tl.tensor,
    peepholes: tl.tensor,
    reset_bias: tl.tensor,
    y: tl.tensor,
    last_h: tl.tensor,
    last_c: tl.tensor,
    scratch: tl.tensor,
    fault: tl.tensor,
    steps: int,
    batch: int,
    sizes: tl.tuple,
    functions: tl.tuple,
    GATES: tl.constexpr,
    PLANES: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    FIRST_BACKWARD: tl.constexpr,
    RESET_FIRST: tl.constexpr,
    INPUT_FORGET: tl.constexpr,
    ELEMENT: tl.constexpr,
    Y_ELEMENT: tl.constexpr,
    H_ELEMENT: tl.constexpr,
    C_ELEMENT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Every tensor is dense. The weights are (directions, gates, hidden, depth)."""
    spend_registers()
    index = begin(schedule)
    direction = index % DIRECTIONS
    m = (index // DIRECTIONS * BM + tl.arange(0, BM))[:, None]
    units = tl.arange(0, BN)[None, :]
    rows = m < batch
    if lengths is None:
        length = tl.where(rows, steps, 0)
    else:
        length = tl.load(lengths + m, rows, 0).to(tl.int64)
        tl.store(fault + m * 0, 1, rows & ((length < 0) | (length > steps)))
    plane, gate_weights = BM * sizes.pitch, sizes.hidden * sizes.depth
    states = scratch + index * PLANES * plane + tl.arange(0, BM)[:, None] * sizes.pitch
    weights += direction * GATES * gate_weights
    ends = (direction * batch + m) * sizes.hidden

    for first in range(0, sizes.pitch, BN):
        n = first + units
        live = rows & (length > 0) & (n < sizes.hidden)
        tl.store(states + n, _start(initial_h, ends + n, live))
        if GATES == 4:
            tl.store(states + 2 * plane + n, _start(initial_c, ends + n, live))
    tl.debug_barrier()

    # A step loads what the one before stored, so this loop must not be pipelined.
    for step in tl.range(steps, num_stages=1):
        time = tl.where(direction >= FIRST_BACKWARD, steps - 1 - step, step)
        old, new = states + step % 2 * plane, states + (step + 1) % 2 * plane
        row = (time * batch + m) * DIRECTIONS + direction
        share = shares + row * (GATES * sizes.hidden)
        if RESET_FIRST:
            for first in tl.range(0, sizes.pitch, BN, num_stages=1):
                n = first + units
                total = widen(tl.load(share + sizes.hidden + n, rows & (n < sizes.hidden), 0.0))
                total = _recur((total,), old, weights + gate_weights, n, sizes, BK, ELEMENT)[0]
                tl.store(states + 4 * plane + n, _activated(functions[0], direction, total) * tl.load(old + n))
            tl.debug_barrier()
        for first in tl.range(0, sizes.pitch, BN, num_stages=1):
            n = first + units
            columns = n < sizes.hidden
            running = (time < length) & columns
            sums: tl.tuple = ()
            for gate in tl.static_range(GATES):
                sums = sums + (widen(tl.load(share + gate * sizes.hidden + n, rows & columns, 0.0)),)
            before = tl.load(old + n)
            if GATES == 1:
                h = _activated(functions[0], direction, _recur(sums, old, weights, n, sizes, BK, ELEMENT)[0])
            elif GATES == 3:
                if RESET_FIRST:
                    update = _recur((sums[0],), old, weights, n, sizes, BK, ELEMENT)[0]
                    own = weights + 2 * gate_weights
                    candidate = _recur((sums[2],), states + 4 * plane, own, n, sizes, BK, ELEMENT)[0]
                else:
                    recurred = tl.zeros((BM, BN), tl.float32)
                    if reset_bias is not None:
                        recurred += widen(tl.load(reset_bias + direction * sizes.hidden + n, columns, 0.0))
                    totals = _recur((sums[0], sums[1], recurred), old, weights, n, sizes, BK, ELEMENT)
                    update = totals[0]
                    candidate = sums[2] + _activated(functions[0], direction, totals[1]) * totals[2]
                update = _activated(functions[0], direction, update)
                h = (1.0 - update) * _activated(functions[1], direction, candidate) + update * before
            else:
                memory = tl.load(old + 2 * plane + n)
                totals = _recur(sums, old, weights, n, sizes, BK, ELEMENT)
                admit, emit, keep = totals[0], totals[1], totals[2]
                if peepholes is not None:
                    peeps = peepholes + direction * 3 * sizes.hidden + n
                    admit += widen(tl.load(peeps, columns, 0.0)) * memory
                    keep += widen(tl.load(peeps + 2 * sizes.hidden, columns, 0.0)) * memory
                admit = _activated(functions[0], direction, admit)
                if INPUT_FORGET:
                    keep = 1.0 - admit
                else:
                    keep = _activated(functions[0], direction, keep)
                c = keep * memory + admit * _activated(functions[1], direction, totals[3])
                if peepholes is not None:
                    emit += widen(tl.load(peeps + sizes.hidden, columns, 0.0)) * c
                h = _activated(functions[0], direction, emit) * _activated(functions[2], direction, c)
                tl.store(new + 2 * plane + n, tl.where(running, c, memory))
            tl.store(new + n, tl.where(running, h, before))
            tl.store(y + row * sizes.hidden + n, narrow(tl.where(running, h, 0.0), Y_ELEMENT), rows & columns)
        tl.debug_barrier()
    release(schedule)

    final = states + steps % 2 * plane
    for first in range(0, sizes.pitch, BN):
        n = first + units
        tl.store(last_h + ends + n, narrow(tl.load(final + n), H_ELEMENT), rows & (n < sizes.hidden))
        if GATES == 4:
            tl.store(last_c + ends + n, narrow(tl.load(final + 2 * plane + n), C_ELEMENT), rows & (n < sizes.hidden))


@dataclass(frozen=True)
class Recurrence(Task[Config]):
    tunable: ClassVar[bool] = False
    op: Recurrent
    weights: Tensor
    """With the depth innermost, in the type that it multiplies in."""
    shares: Tensor
    optional: dict[str, Tensor]
    outputs: tuple[Tensor, ...]
    element: Element

    def configs(self, target: Target) -> Sequence[Config]:
        """None depends on the length or the batch. The later ones take less shared memory."""
        whole, size = max(power_of_two(self.weights.shape[1]), 16), self.element.size
        if target.interpreted:
            return [Config(min(whole, 256), min(whole, 256), 4, 1)]
        columns = min(whole, (128 if target.shared_memory > 128 << 10 else 64) if target.tensor_cores else 32)
        deepest = min(columns, 128 // size if target.tensor_cores and self.element is not FP32 else 16)
        stage = GATES[self.op.cell] * columns * size + 4 * _SEQUENCES
        depths = [n for n in (64, 32) if n <= deepest and 3 * n * stage <= target.shared_memory] + [16]
        warps = 8 if columns >= 64 else 4
        return [Config(columns, depth, warps, min(cdiv(self.weights.width, depth), 3)) for depth in depths]

    def call(self, config: Config) -> Call:
        op, (y, h, *c) = self.op, self.outputs
        steps, batch, directions, hidden = y.shape
        depth = self.weights.width
        sizes = Sizes(hidden, depth, cdiv(hidden, config.columns) * config.columns, Size(depth))
        programs = directions * cdiv(batch, _SEQUENCES)
        functions = []
        for which, activations in enumerate(zip(*op.activations, strict=True)):
            clip = op.clip if op.clip and which < 2 else 0.0
            kinds, distinct = list(ACTIVATIONS), dict.fromkeys(activations)
            functions.append(tuple(Function(kinds.index(name), alpha, beta, clip) for name, alpha, beta in distinct))
        arguments = {
            **dict.fromkeys(("lengths", "initial_h", "initial_c", "peepholes", "reset_bias")),
            **self.optional,
            "weights": self.weights,
            "shares": self.shares,
            "y": Written(y),
            "last_h": Written(h),
            "last_c": Written(c[0]) if c else None,
            "scratch": Scratch(FP32, programs * _PLANES * _SEQUENCES * sizes.pitch),
            "fault": Fault(bad_lengths(steps)) if "lengths" in self.optional else None,
            "steps": Size(steps),
            "batch": Size(batch),
            "sizes": sizes,
            "functions": tuple(functions),
            "GATES": GATES[op.cell],
            "PLANES": _PLANES,
            "DIRECTIONS": directions,
            "FIRST_BACKWARD": op.backward.count(False),
            "RESET_FIRST": op.cell == "gru" and not op.linear_before_reset,
            "INPUT_FORGET": op.input_forget,
            "ELEMENT": self.element,
            "Y_ELEMENT": y.element,
            "H_ELEMENT": h.element,
            "C_ELEMENT": self.outputs[-1].element,
            "BM": _SEQUENCES,
            "BN": config.columns,
            "BK": config.depth,
        }
        return Call(recurrent, (programs,), arguments, config.warps, config.stages)

    @property
    def flops(self) -> int:
        steps, batch, directions, width = self.shares.shape
        return 2 * steps * batch * directions * width * self.weights.shape[1]
