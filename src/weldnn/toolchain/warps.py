"""What the instructions of `kernels/common/hopper.py` do, for interpreting a kernel whose warps take roles.

A cluster's warps run in turn, each until it must wait, so a wait that nothing ends is an error. Copies land at once,
and products are worked out as late as they may be, so a stage that is freed too early gives a wrong result. Shared
memory starts as NaN, and is not swizzled.
"""

import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from weldnn.graph.types import BFLOAT16, FP8, Array, dtype_named
from weldnn.kernels.common import hopper
from weldnn.plan.plan import Launch

_TYPES = {"fp16": "float16", "bf16": BFLOAT16, "tf32": "float32", "fp8": FP8, "i8": "int8"}


class Boxes(NamedTuple):
    """A tensor map."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    steps: Sequence[int]
    box: Sequence[int]
    size: int
    """Of an element."""

    def at(self, corner: Sequence[int]) -> Array:
        steps = self.steps or [1] * len(corner)
        places = np.ix_(*(start + np.arange(n) * step for start, n, step in zip(corner, self.box, steps, strict=True)))
        inside = np.ones(self.box, bool)
        for place, n in zip(places, self.shape, strict=True):
            inside &= (place >= 0) & (place < n)
        count = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * (count * self.size)).from_address(self.address))
        memory = memory.view(f"u{self.size}")
        offsets = sum(place * stride for place, stride in zip(places, self.strides, strict=True))
        return (memory[offsets * inside] * inside).ravel().view(np.uint8)


@dataclass
class _Barrier:
    arrivals: int
    arrived: int = 0
    expected: int = 0
    phase: int = 0

    def count(self, arrivals: int, expected: int) -> None:
        self.arrived, self.expected = self.arrived + arrivals, self.expected + expected
        assert self.arrived <= self.arrivals, "a barrier has more arrivals than it was prepared for"
        if self.arrived == self.arrivals and not self.expected:
            self.arrived, self.phase = 0, self.phase ^ 1


@dataclass
class _Program:
    place: tuple[int, int]
    running: int
    """Its warps that have not ended."""
    memory: Array
    met: int = 0
    barriers: dict[int, _Barrier] = field(default_factory=dict)


def _runs(addresses: Array, run: int) -> Array:
    """Where a tile's 16-bit numbers lie, if each run follows its first."""
    assert not (addresses[:, ::run] % (2 * run)).any(), "a run is not aligned"
    return np.repeat(addresses[:, ::run] // 2, run, 1) + np.arange(addresses.shape[1]) % run


class Warp:
    """Its public methods are the instructions."""

    def __init__(self, index: int, program: _Program, cluster: list[_Program], back: threading.Semaphore) -> None:
        self._index, self._program, self._cluster, self._back = index, program, cluster, back
        self._turn, self._batches = threading.Semaphore(0), deque[list[Callable[[], None]]]([[]])
        self._until: Callable[[], bool] = lambda: True
        self._error: BaseException | None = None
        self._ended, self._met, self._warps = False, 0, program.running

    def claim(self, registers: int, sums: int) -> int:
        self._sums = np.full((sums, 8, 4), -1, np.int32)
        return 0

    def opaque(self, value: int) -> int:
        return value

    def warp(self) -> int:
        return self._index

    def elected(self) -> int:
        return 1

    def trade_registers(self, count: int, more: bool) -> None:
        pass

    def fetch_map(self, boxes: Boxes) -> None:
        pass

    def prepare(self, start: int, pairs: int, first: int, second: int) -> None:
        assert pairs <= 32 and start % 8 == 0 and start + 16 * pairs <= self._program.memory.size
        for index in range(2 * pairs):
            self._program.barriers[start + 8 * index] = _Barrier(second if index % 2 else first)

    def meet(self, cluster: bool) -> None:
        programs, self._met, self._program.met = (
            self._cluster if cluster else [self._program],
            self._met + 1,
            self._program.met + 1,
        )
        self._wait(lambda: all(one.met >= self._met * self._warps for one in programs))

    def expect(self, barrier: int, count: int) -> None:
        self._program.barriers[barrier].count(1, count)

    def arrive(self, barrier: int, programs: int, wanted: bool) -> None:
        for program in self._programs(programs) if wanted else ():
            program.barriers[barrier].count(1, 0)

    def wait_for(self, barrier: int, parity: int) -> None:
        self._wait(lambda: self._program.barriers[barrier].phase != parity)

    def copy(self, to: int, boxes: Boxes, corner: Sequence[int], barrier: int, programs: int) -> None:
        assert to % (8 * boxes.box[-1] * boxes.size) == 0, "a box must start where the swizzle does"
        for program in self._programs(programs):
            self._deliver(program, to, boxes.at(corner), barrier)

    def clear_sums(self, count: int) -> None:
        self._settled()[:count] = 0

    def multiply(self, first: int, a: int, b: int, shape: Sequence[int], starts: bool, element: str) -> None:
        blocks, columns, depth = shape
        assert starts or self._batches[-1], "a batch of products must start with a fence"
        left, right = a + np.arange(64 * blocks * depth), b + np.arange(columns * depth)
        self._add_product(first, left.reshape(-1, depth), right.reshape(-1, depth), element)

    def multiply_windows(self, a: int, b: int, taps: Sequence[int], pitch: int, columns: int, element: str) -> None:
        rows, k = np.arange(64)[:, None], np.arange(16 * (len(taps) + len(taps) % 2))
        left = a + rows // 8 * pitch + rows % 8 * 16 + np.take(taps, k // 16, mode="clip") + k % 16
        self._add_product(0, left, b + k // 64 * columns * 64 + np.arange(columns)[:, None] * 64 + k % 64, element)

    def wait_for_products(self, left: int) -> None:
        self._batches.append([])
        self._finish(left)

    def settle(self) -> None:
        self._finish(0)

    def send_sums(self, count: int, to: int, barrier: int, program: int) -> None:
        self._deliver(self._cluster[program], to, self._settled()[:count].ravel().view(np.uint8), barrier)

    def add_sums(self, count: int, start: int, element: str) -> None:
        sums = self._numbers(element)[:count]
        sums += self._program.memory[start : start + count * 128].view(sums.dtype).reshape(sums.shape)

    def sums_of(self, first: int, blocks: int, columns: int, run: int, element: str) -> Array:
        sums = self._settled()[hopper.held_sums(first, blocks, columns, run)].reshape(2 * blocks, run, 8, 4)
        return sums.transpose(0, 2, 3, 1).reshape(16 * blocks, -1).view(np.int32 if element == "i8" else np.float32)

    def places(self, count: int, axis: int, run: int, across: int) -> Array:
        return np.expand_dims(np.arange(count, dtype=np.int32), 1 - axis)

    def store_halves(self, addresses: Array, values: Array, wanted: Array, run: int) -> None:
        addresses, wanted = (np.broadcast_to(x, values.shape) for x in (addresses, wanted))
        self._program.memory.view(np.uint16)[_runs(addresses, run)[wanted]] = values.view(np.uint16)[wanted]

    def load_halves(self, addresses: Array, run: int) -> Array:
        return self._program.memory.view(np.float16)[_runs(addresses, run)]

    def publish(self) -> None:
        self.meet(False)

    def _add_product(self, first: int, left: Array, right: Array, element: str) -> None:
        """Of the tiles whose bytes lie at these addresses."""
        blocks = len(left) // 64
        sums = self._numbers(element)[first : first + blocks * len(right) // 2]

        def add() -> None:
            mine = left.reshape(blocks, 4, 16, -1)[:, self._index % 4]
            a, b = (
                self._program.memory[at].view(dtype_named(_TYPES[element])).astype(sums.dtype) for at in (mine, right)
            )
            sums[:] += (a @ b.T).reshape(blocks, 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(sums.shape)

        self._batches[-1].append(add)

    def _finish(self, left: int) -> None:
        while len(self._batches) > left + 1:
            for add in self._batches.popleft():
                add()

    def _numbers(self, element: str) -> Array:
        return self._sums.view(np.int32 if element == "i8" else np.float32)

    def _settled(self) -> Array:
        assert not any(self._batches), "sums are touched while a product is in flight"
        return self._sums

    def _programs(self, count: int) -> list[_Program]:
        programs = self._cluster[:count] if count > 1 else [self._program]
        assert all(program.running for program in programs), "a program is written to after its end"
        return programs

    def _deliver(self, program: _Program, to: int, data: Array, barrier: int) -> None:
        assert program.running, "a program is written to after its end"
        program.memory[to : to + data.size] = data
        program.barriers[barrier].count(0, -data.size)

    def _wait(self, until: Callable[[], bool]) -> None:
        if not until():
            self._until = until
            self._back.release()
            self._turn.acquire()

    def _run(self, kernel: Callable[[], None]) -> None:
        self._turn.acquire()
        try:
            with np.errstate(all="ignore"):
                kernel()
        except BaseException as error:
            self._error = error
        self._ended, self._program.running = True, self._program.running - 1
        self._back.release()


def run(kernel: Callable[[], None], launch: Launch, enter: Callable[[Warp, tuple[int, int]], None]) -> None:
    """`enter` is told each warp whose turn it is, and its program's place in the grid."""
    sides, warps = launch.cluster or (1, 1), launch.kernel.warps
    for x, y in itertools.product(*(range(0, launch.grid[axis], sides[axis]) for axis in (0, 1))):
        places = [(x + i, y + j) for j in range(sides[1]) for i in range(sides[0])]
        cluster = [_Program(place, warps, np.full(launch.shared, 0xFF, np.uint8)) for place in places]
        back = threading.Semaphore(0)
        left = [Warp(index, program, cluster, back) for program in cluster for index in range(warps)]
        for warp in left:
            threading.Thread(target=warp._run, args=(kernel,), daemon=True).start()
        while left:
            warp = next((warp for warp in left if warp._until()), None)  # type: ignore[assignment]
            assert warp, "every warp is waiting"
            enter(warp, warp._program.place)
            warp._turn.release()
            back.acquire()
            if warp._error:
                raise warp._error
            if warp._ended:
                left.remove(warp)
