"""What differs between GPU generations and the interpreter, behind functions that mean the same on all."""

from typing import Any

import triton
import triton.language as tl

from weldnn.plan.plan import Schedule

BACKWARDS = tl.constexpr(int(Schedule.BACKWARDS))
RELEASE_EARLY = tl.constexpr(int(Schedule.RELEASE_EARLY))
RELEASE_LATE = tl.constexpr(int(Schedule.RELEASE_LATE))
PREFETCH = tl.constexpr(int(Schedule.PREFETCH))
LOW_OCCUPANCY = tl.constexpr("// needs no occupancy")
"""What the toolchain looks for in the PTX."""


def arch(_semantic: Any = None) -> tl.constexpr:
    """The compute capability that is being compiled for, such as 90. In the interpreter it is 0."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) if _semantic else 0)


arch.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def program(schedule: tl.tensor) -> tl.tensor:
    """This program's place along the grid's first axis, in the integer type that the launch's offsets need."""
    index = tl.program_id(0)
    index = tl.where((schedule & BACKWARDS) != 0, tl.num_programs(0) - 1 - index, index)
    return (index & 0x7FFFFFFF).to(schedule.dtype)  # Known not to be negative, it divides faster.


@triton.jit
def wait(schedule: tl.tensor) -> None:
    """Waits for the launches before. Every program must, before it touches anything but constants."""
    if arch() >= 90:
        tl.extra.cuda.gdc_wait()
        if (schedule & RELEASE_EARLY) != 0:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def begin(schedule: tl.tensor) -> tl.tensor:
    """`wait` and `program`: how most kernels start."""
    wait(schedule)
    return program(schedule)


@triton.jit
def release(schedule: tl.tensor) -> None:
    """Marks the end of a kernel's main loop."""
    if arch() >= 90:
        if (schedule & RELEASE_LATE) != 0:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def spend_registers() -> None:
    """Lets the assembler keep all loads in flight. It may else wait for each in turn, to fit more programs on an SM."""
    if arch():
        tl.inline_asm_elementwise(LOW_OCCUPANCY, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(schedule: tl.tensor, constant: tl.tensor, chunks: int) -> None:
    """Asks for a constant's first `chunks` kilobytes to be brought into the L2 cache. The programs share the work."""
    if arch() >= 90:
        share = tl.cdiv(chunks, tl.num_programs(0))
        first = tl.program_id(0) * share
        if ((schedule & PREFETCH) != 0) & (first < chunks) & (tl.program_id(1) == 0):
            tl.inline_asm_elementwise(
                "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
                " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=&r,l,r",
                [constant.to(tl.int64) + first * 1024, (tl.minimum(share, chunks - first) * 1024).to(tl.int32)],
                dtype=tl.int32,
                is_pure=False,
                pack=1,
            )


@triton.jit
def arrives_last(counter: tl.tensor, programs: int) -> tl.tensor:
    """Whether this program is the last of several to get here. That one sees what all of them stored."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1) == programs - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def _unary(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    """As accurate as `tl.exp`, but 0 where that is subnormal."""
    if arch() == 0:
        return tl.exp(x)
    else:
        return _unary("ex2.approx.ftz.f32 $0, $1;", x * 1.4426950408889634)


@triton.jit
def quick_reciprocal(x: tl.tensor) -> tl.tensor:
    """Good to the last bit but one, for normal numbers."""
    if arch() == 0:
        return 1.0 / x
    else:
        return _unary("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def approx_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 11 bits."""
    if arch() == 0:
        return tl.where(tl.abs(x) < 0.01, x, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))
    else:
        return _unary("tanh.approx.f32 $0, $1;", x)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Floats as float32, which all arithmetic uses. Integers stay."""
    if arch() < 80 and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif arch() == 0 and x.dtype == tl.float8e4nv:
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint32)
        value = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), value)
    elif x.dtype.is_floating():
        return x.to(tl.float32)
    else:
        return x


@triton.jit
def decode(x: tl.tensor, zero: float) -> tl.tensor:
    """`x - zero` in float32."""
    if (
        arch() > 0 and x.dtype == tl.int8
    ):  # Left to itself, the compiler converts from 8 bits, at a quarter of the rate.
        return tl.inline_asm_elementwise("cvt.rn.f32.s32 $0, $1;", "=f,r", [x.to(tl.int32)], tl.float32, True, 1) - zero
    else:
        return widen(x).to(tl.float32) - zero


@triton.jit
def load_numbers(pointers: tl.tensor, mask: tl.tensor, zero: float) -> tl.tensor:
    """Floats, or int8 less its zero point, as float32, with zeros where masked."""
    if pointers.dtype.element_ty == tl.int8:
        return decode(tl.load(pointers, mask, zero), zero)
    else:
        return widen(tl.load(pointers, mask, 0.0))


@triton.jit
def _to_fp8(x: tl.tensor) -> tl.tensor:
    """Four at a time. Triton converts pairs, and ptxas 12 loses one that is both packed and used elsewhere."""
    return tl.inline_asm_elementwise(
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }",
        "=r,f,f,f,f",
        [x],
        dtype=tl.int8,
        is_pure=True,
        pack=4,
    ).to(tl.float8e4nv, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of a type of element."""
    if ELEMENT == "fp16":
        return x.to(tl.float16)
    elif ELEMENT == "fp32" or (ELEMENT == "fp8" and x.dtype == tl.float8e4nv):
        return x
    elif ELEMENT == "fp8" and arch() > 0 and x.numel >= 4:
        return _to_fp8(x)
    elif ELEMENT == "fp8":
        size = tl.minimum(tl.abs(x), 448.0)
        step = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000).to(
            tl.float32, bitcast=True
        ) * 2.0**20
        code = tl.where(x == x, ((size + step - step) * 2.0**-120).to(tl.int32, bitcast=True) >> 20, 0x7F)
        return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    elif ELEMENT == "bf16" and arch() >= 80:
        return x.to(tl.bfloat16)
    elif ELEMENT == "bf16":
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit
def zeroed(x: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Zeros where it is not kept. fp8 is chosen in float32, so that its bytes stay packed (see `_to_fp8`)."""
    if x.dtype == tl.float8e4nv:
        return narrow(tl.where(kept, widen(x), 0.0), "fp8")
    else:
        return tl.where(kept, x, tl.zeros_like(x))


@triton.jit
def saturate(x: tl.tensor, TYPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of a narrow integer type."""
    if arch() > 0 and tl.int8 == TYPE and x.numel >= 4:  # The assembler makes one instruction of each two roundings.
        return tl.inline_asm_elementwise(
            "{ .reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2;"
            " cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 high, d, c, 0;"
            " cvt.pack.sat.s8.s32.b32 $0, b, a, high; }",
            "=r,f,f,f,f",
            [x],
            dtype=tl.int8,
            is_pure=True,
            pack=4,
        )
    else:  # Adding 1.5 * 2^23 leaves the whole number in the low bits.
        clipped = tl.where(x == x, tl.minimum(tl.maximum(x, LOW), HIGH), 0.0)
        return (clipped + 12582912.0).to(tl.int32, bitcast=True).to(TYPE)


@triton.jit
def no_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """What `dot` starts from."""
    return tl.zeros((ROWS, COLUMNS), tl.int32 if ELEMENT == "i8" else tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """`total + a @ b` on the tensor cores, if Triton uses them. Float32 takes three passes, for 21 of its 24 bits."""
    if ELEMENT == "i8" and arch() < 80:  # Float32 holds one step's sums exactly.
        return total + tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee").to(tl.int32)
    elif ELEMENT == "i8":
        return tl.dot(a, b, total, out_dtype=tl.int32)
    elif arch() < 80:
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    elif ELEMENT == "fp32":
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total, input_precision="tf32")
