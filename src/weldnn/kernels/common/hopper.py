"""The instructions of compute capability 9.0 that Triton keeps to itself: barriers, TMA, wgmma and clusters.

A kernel that uses them is written in Gluon as the program of one warp, and starts with `claim`. Its warps take
different roles, so it may use nothing for which Triton would need shared memory or a barrier. Addresses in shared
memory are plain integers. The sums of its products are registers that only these functions name, so that no compiler
moves them while a product is in flight.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl

POOL, THREAD, CLAIM = "claimed_memory", "%thread", "// claims"
"""What the toolchain gives a meaning to: the shared memory, a thread's place in its program, and the kernel's needs."""

_PRODUCTS = {
    "fp16": ("k16.f32.f16.f16", ", 1, 1, 0, 0"),
    "bf16": ("k16.f32.bf16.bf16", ", 1, 1, 0, 0"),
    "tf32": ("k8.f32.tf32.tf32", ", 1, 1"),
    "fp8": ("k32.f32.e4m3.e4m3", ", 1, 1"),
    "i8": ("k32.s32.s8.s8", ""),
}
"""The end of the instruction's name, and the operands that leave its factors as they are."""


class _Emit:
    """Puts PTX into the kernel that is being compiled."""

    def __init__(self, semantic: Any) -> None:
        self.semantic = semantic

    def __call__(self, text: str, *operands: Any) -> tl.tensor:
        """On integers and pointers. $0 is the result, and $1 the first operand."""
        values = [self.semantic.to_tensor(operand) for operand in operands]
        return self.each(
            text, 1, tl.int32, *(x if x.dtype.is_ptr() else self.semantic.cast(x, tl.int32) for x in values)
        )

    def each(self, text: str, count: int, result: tl.dtype, *tiles: tl.tensor) -> tl.tensor:
        """On so many of a thread's elements at a time. The result's words come first, and then each tile's."""

        def words(dtype: tl.dtype) -> list[str]:
            return ["l"] if dtype.is_ptr() else ["r"] * (count * dtype.primitive_bitwidth // 32)

        constraints = ",".join(
            [f"={word}" for word in words(result)] + [word for x in tiles for word in words(x.dtype)]
        )
        return tl.inline_asm_elementwise(text, constraints, tiles, result, False, count, _semantic=self.semantic)


def _plain(value: Any) -> Any:
    if isinstance(value, tl.tuple | tuple | list):
        return tuple(map(_plain, value))
    return _plain(value.value) if isinstance(value, tl.constexpr) else value


def _instruction(write: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of kernels from one that takes an `_Emit`, and constants as plain values."""

    def builtin(*arguments: Any, _semantic: Any = None) -> Any:
        return write(_Emit(_semantic), *_plain(arguments))

    functools.update_wrapper(builtin, write)
    del builtin.__wrapped__  # type: ignore[attr-defined]
    builtin.__triton_builtin__ = True  # type: ignore[attr-defined]
    return builtin


@_instruction
def claim(emit: _Emit, registers: int, sums: int) -> tl.tensor:
    """States a thread's registers and sums. Gives the start of the shared memory."""
    return emit(f"{CLAIM} {registers}\n.reg .b32 sum<{sums}>; mov.u32 $0, {POOL};")


@_instruction
def opaque(emit: _Emit, value: Any) -> tl.tensor:
    """Hides it from the compiler, which might else copy what warps must do together into each one's own branch."""
    return emit("mov.u32 $0, $1;", value)


@_instruction
def warp(emit: _Emit) -> tl.tensor:
    """Through a shuffle, by which the assembler knows that all its threads agree."""
    return emit(f"mov.u32 $0, {THREAD}; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1;")


@_instruction
def elected(emit: _Emit) -> tl.tensor:
    """1 in one thread of the warp, and else 0."""
    return emit("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }")


@_instruction
def trade_registers(emit: _Emit, count: int, more: bool) -> None:
    """Four warps together give up registers, or wait to take those that others gave up."""
    emit(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


@_instruction
def prepare(emit: _Emit, start: Any, pairs: Any, first: int, second: int) -> None:
    """Up to 32 pairs of barriers. A phase ends after so many arrivals, once the bytes that it expects have come."""
    lines = ".reg .pred p; .reg .b32 at; mov.u32 at, %laneid; setp.lt.u32 p, at, $2; mad.lo.u32 at, at, 16, $1;"
    name = "@p mbarrier.init.shared::cta.b64"
    emit(f"{{ {lines} {name} [at], {first}; {name} [at + 8], {second}; }}", start, pairs)


@_instruction
def meet(emit: _Emit, cluster: Any) -> None:
    """Waits for every thread of the program, or of its cluster. They then see the barriers that were prepared."""
    both = "@p barrier.cluster.arrive.relaxed.aligned; @p barrier.cluster.wait.aligned; @!p bar.sync 0;"
    emit(f"{{ .reg .pred p; setp.ne.u32 p, $1, 0; fence.mbarrier_init.release.cluster; {both} }}", cluster)


@_instruction
def expect(emit: _Emit, barrier: Any, count: Any) -> None:
    """Arrives, and has the phase wait for so many bytes."""
    emit("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", barrier, count)


@_instruction
def arrive(emit: _Emit, barrier: Any, programs: int, wanted: Any) -> None:
    """Once for the warp, if wanted. With several `programs`, at that barrier of each in the cluster."""
    if programs == 1:
        text = "elect.sync _|p, -1; setp.ne.and.u32 p, $2, 0, p; @p mbarrier.arrive.shared::cta.b64 _, [$1];"
    else:
        text = (
            f".reg .b32 lane, there; mov.u32 lane, %laneid; setp.lt.u32 p, lane, {programs};"
            " setp.ne.and.u32 p, $2, 0, p; @p mapa.shared::cluster.u32 there, $1, lane;"
            " @p mbarrier.arrive.shared::cluster.b64 _, [there];"
        )
    emit(f"{{ .reg .pred p; {text} }}", barrier, wanted)


@_instruction
def wait_for(emit: _Emit, barrier: Any, parity: Any) -> None:
    """Until the phase of this parity has ended. For a new barrier, parity 1 has."""
    trying = "again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again;"
    emit(f"{{ .reg .pred p; {trying} }}", barrier, parity)


@_instruction
def fetch_map(emit: _Emit, tensor_map: Any) -> None:
    """Has TMA read a tensor map ahead of its use."""
    emit("prefetch.tensormap [$1];", tensor_map)


@_instruction
def copy(emit: _Emit, to: Any, tensor_map: Any, corner: Sequence[Any], barrier: Any, programs: int) -> None:
    """Starts TMA on a box, whose bytes count at the barrier. With several `programs`, each in the cluster gets it."""
    name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$1], [$2, {{{', '.join(f'${4 + i}' for i in range(len(corner)))}}}], [$3]"
    text = f"{name} {operands};" if programs == 1 else f"{name}.multicast::cluster {operands}, {2**programs - 1};"
    emit(text, to, tensor_map, barrier, *corner[::-1])


@_instruction
def clear_sums(emit: _Emit, count: int) -> None:
    emit(" ".join(f"mov.b32 sum{index}, 0;" for index in range(count)))


@_instruction
def multiply(emit: _Emit, first: int, a: Any, b: Any, shape: Sequence[int], starts: bool, element: str) -> None:
    """Has four warps add a product to the sums from `first` on. `starts` is for the first after any wait.

    `shape` is the blocks of 64 rows at `a`, the rows at `b`, and the bytes in a row. The tiles are as TMA leaves them.
    Its swizzle follows from the address, so `a` may be any row.
    """
    (blocks, columns, depth), lines = shape, []
    for k, block in itertools.product(range(0, depth, 32), range(blocks)):
        tiles = _swizzled(64 * block * depth + k, depth), _swizzled(k, depth)
        lines.append(_product(first + block * columns // 2, columns, *tiles, element))
    _multiply(emit, a, b, lines, starts)


@_instruction
def multiply_windows(emit: _Emit, a: Any, b: Any, taps: Sequence[int], pitch: int, columns: int, element: str) -> None:
    """The same for 8 lines of 8 rows. A row has 16 bytes for each tap, so far past its start, and is 16 past the last.

    `pitch` is between lines. At `b` lie tiles with rows of 64 bytes, for four taps each.
    """
    lines = []
    for i in range(0, len(taps), 2):
        apart = taps[min(i + 1, len(taps) - 1)] - taps[i]
        tiles = (taps[i] // 16 | apart // 16 << 16, pitch // 16), _swizzled(i // 4 * columns * 64 + i % 4 * 16, 64)
        lines.append(_product(0, columns, *tiles, element))
    _multiply(emit, a, b, lines, True)


def _swizzled(offset: int, depth: int) -> tuple[int, int]:
    """The two words of a matrix descriptor, less its address."""
    return offset // 16, depth // 2 | {128: 1, 64: 2, 32: 3}[depth] << 30


def _product(first: int, columns: int, a: tuple[int, int], b: tuple[int, int], element: str) -> str:
    (name, plain), sums = _PRODUCTS[element], ", ".join(f"sum{first + i}" for i in range(columns // 2))
    return (
        f"add.u32 low, a, {a[0]}; mov.b64 left, {{low, {a[1]}}};"
        f" add.u32 low, b, {b[0]}; mov.b64 right, {{low, {b[1]}}};"
        f" wgmma.mma_async.sync.aligned.m64n{columns}{name} {{{sums}}}, left, right, 1{plain};"
    )


def _multiply(emit: _Emit, a: Any, b: Any, products: list[str], starts: bool) -> None:
    start = "{ .reg .b32 a, b, low; .reg .b64 left, right; bfe.u32 a, $1, 4, 14; bfe.u32 b, $2, 4, 14;"
    emit("\n".join([start, *["wgmma.fence.sync.aligned;"] * starts, *products, "}"]), a, b)


@_instruction
def wait_for_products(emit: _Emit, left: int) -> None:
    """Makes a batch of those since the last call, and waits until no more than so many batches are in flight."""
    emit(f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {left};")


@_instruction
def settle(emit: _Emit) -> None:
    """Waits for all the batches."""
    emit("wgmma.wait_group.sync.aligned 0;")


@_instruction
def send_sums(emit: _Emit, count: int, to: Any, barrier: Any, program: Any) -> None:
    """Into the memory of a program of the cluster, where their bytes count at the barrier."""
    lines = [".reg .b32 to, barrier; mov.u32 to, %laneid; mad.lo.u32 to, to, 16, $1;"]
    lines.append("mapa.shared::cluster.u32 to, to, $3; mapa.shared::cluster.u32 barrier, $2, $3;")
    for i in range(0, count, 4):
        name, sums = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes", (f"sum{i + j}" for j in range(4))
        lines.append(f"{name}.v4.b32 [to + {128 * i}], {{{', '.join(sums)}}}, [barrier];")
    emit("\n".join(["{", *lines, "}"]), to, barrier, program)


@_instruction
def add_sums(emit: _Emit, count: int, start: Any, element: str) -> None:
    """Adds those that were sent there."""
    lines = [".reg .b32 at, x<4>; mov.u32 at, %laneid; mad.lo.u32 at, at, 16, $1;"]
    for i in range(0, count, 4):
        lines.append(f"ld.shared.v4.b32 {{x0, x1, x2, x3}}, [at + {128 * i}];")
        lines += [f"add.{'s32' if element == 'i8' else 'f32'} sum{i + j}, sum{i + j}, x{j};" for j in range(4)]
    emit("\n".join(["{", *lines, "}"]), start)


def held_sums(first: int, blocks: int, columns: int, run: int) -> list[int]:
    """Those of `sums_of`, in the order in which a thread holds them."""
    cells = ((block, half, i) for block in range(blocks) for half in range(2) for i in range(run))
    return [first + block * columns // 2 + i // 2 * 4 + 2 * half + i % 2 for block, half, i in cells]


def _layout(run: int, across: int = 4) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, run], [32 // across, across], [1, 1], [1, 0])


@_instruction
def sums_of(emit: _Emit, first: int, blocks: int, columns: int, run: int, element: str) -> tl.tensor:
    """A warp's 16 rows of each block, by the columns that `2 * run` sums of a thread hold, from the sum `first` on.

    A thread has two of every eight columns. They are given side by side, so filters must be put in the order that
    undoes that: the pair `j` of a thread `t`'s run, which is filter `run * t + 2 * j`, in row `8 * j + 2 * t`.
    """
    text = " ".join(f"mov.b32 ${place}, sum{i};" for place, i in enumerate(held_sums(first, blocks, columns, run)))
    like = emit.semantic.full([16 * blocks, 4 * run], 0, tl.int32, _layout(run))
    return emit.each(text, 2 * run * blocks, tl.int32 if element == "i8" else tl.float32, like)


@_instruction
def places(emit: _Emit, count: int, axis: int, run: int, across: int) -> tl.tensor:
    """The indices along an axis of a tile that has so many threads across, with a run each. `sums_of` has 4."""
    semantic = emit.semantic
    return semantic.expand_dims(semantic.arange(0, count, gl.SliceLayout(1 - axis, _layout(run, across))), 1 - axis)


@_instruction
def store_halves(emit: _Emit, addresses: Any, values: Any, wanted: Any, run: int) -> None:
    """A tile of 16-bit numbers into shared memory. Each thread's run goes to the address of its first."""
    words = ", ".join(f"${3 * run + i}" for i in range(run // 2))
    text = f"{{ .reg .pred p; setp.ne.u32 p, ${2 * run}, 0; @p st.shared.v{run // 2}.b32 [${run}], {{{words}}}; }}"
    emit.each(text, run, tl.int32, addresses, emit.semantic.cast(wanted, tl.int32), values)


@_instruction
def load_halves(emit: _Emit, addresses: Any, run: int) -> tl.tensor:
    """A tile of float16, as `store_halves` left it."""
    words = ", ".join(f"${i}" for i in range(run // 2))
    return emit.each(f"ld.shared.v{run // 2}.b32 {{{words}}}, [${run // 2}];", run, tl.float16, addresses)


@_instruction
def publish(emit: _Emit) -> None:
    """Waits for every thread of the program. They, and their products, then see what was stored."""
    emit("fence.proxy.async.shared::cta; bar.sync 0;")
