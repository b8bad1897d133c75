"""Every use of Triton's compiler and interpreter internals, for releases 3.6 to 3.8."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import itertools
import linecache
import os
import re
import subprocess
import tempfile
import threading
import types
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from weldnn.errors import DeviceError
from weldnn.kernels.common import hopper
from weldnn.kernels.common.codegen import HEADER, INTRINSICS
from weldnn.kernels.common.intrinsics import LOW_OCCUPANCY
from weldnn.plan.kernel import Binary, Fixed, Generated, Group, Kernel, Parameter, Variable
from weldnn.plan.plan import Launch
from weldnn.toolchain import warps

exclusive = threading.RLock()
"""Interpreting patches `triton.language`, so nothing may compile in this process meanwhile."""

_TENSOR_MEMORY = 512
"""The columns that an SM has, if it has any. The driver does not tell."""

_IN_CUDA_12 = {100: (12, 8), 101: (12, 8), 103: (12, 9), 120: (12, 8), 121: (12, 9)}
"""The first release that assembles for a GPU from compute capability 10.0 on. For the others it is 13.0 or later."""


class Host(NamedTuple):
    """What will load a cubin."""

    arch: int
    """If it is newer than the one compiled for, the older generation's PTX is assembled for it."""
    driver: int = 13000


class TooLarge(str):
    """Why a kernel does not fit the GPU, where one with a smaller tile may."""


class Assembler(NamedTuple):
    path: str
    release: tuple[int, ...]
    arch: int
    """A generation for which Triton uses it."""


def assembler(host: Host) -> Assembler:
    """Triton ships two, and chooses by the GPU alone. But a driver loads nothing from a newer major release of CUDA."""
    from triton.backends.nvidia.compiler import get_ptxas

    needed, found = _IN_CUDA_12.get(host.arch, (13, 0)) if host.arch >= 100 else (), []
    for arch in host.arch, min(host.arch, 90):
        tool = get_ptxas(arch)
        found.append(one := Assembler(tool.path, tuple(map(int, tool.version.split("."))), arch))
        if one.release >= needed and one.release[0] <= host.driver // 1000:
            return one
    own = found[0]
    uses = f"Triton {triton.__version__} assembles for sm_{host.arch} with CUDA {own.release[0]}.{own.release[1]}"
    if own.release < needed:
        raise DeviceError(f"{uses} ({own.path}), which does not know that GPU: install Triton 3.8")
    raise DeviceError(
        f"{uses} ({own.path}), whose code this NVIDIA driver cannot load: update the driver to release 580 or later"
    )


@functools.cache
def function_of(name: str) -> triton.JITFunction:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(f"weldnn.kernels.{module}"), function)


@functools.lru_cache(maxsize=512)
def _generated(source: str) -> types.ModuleType:
    """Triton reads a function's text through `linecache`, so that is where the source goes."""
    module = types.ModuleType(f"generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    text, filename = HEADER + source, f"<weldnn {module.__name__}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), module.__dict__)
    return module


@functools.cache
def _code_digest(functions: frozenset[str]) -> str:
    """Of these functions' source, and that of all of weldnn's that they use."""
    pending, texts = [function_of(name) for name in functions], set[str]()
    while pending:
        function = pending.pop()
        if function.src not in texts:
            texts.add(function.src)
            scope, names = function.fn.__globals__, function.fn.__code__.co_names
            modules = [vars(scope[name]) for name in names if isinstance(scope.get(name), types.ModuleType)]
            for used in (space.get(name) for space in (scope, *modules) for name in names):
                if isinstance(used, triton.JITFunction) and used.__module__.startswith("weldnn"):
                    pending.append(used)
                elif used is hopper:
                    texts.add(inspect.getsource(hopper))
                elif isinstance(used, tl.constexpr):
                    texts.add(repr(used))
    return hashlib.sha256("".join([triton.__version__, *sorted(texts)]).encode()).hexdigest()


def _toolchain(host: Host) -> str:
    """The assembler, and the settings of Triton's that change its code."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    tool, nvidia = assembler(host), triton.knobs.nvidia
    settings = sorted(get_cache_invalidating_env_vars().items())
    settings += [nvidia.ptxas_options, nvidia.disable_ptxas_opt, nvidia.libdevice_path]
    settings += [triton.knobs.runtime.override_arch, triton.knobs.language.default_fp_fusion]
    return repr((host.arch, tool.release, os.path.getsize(tool.path), settings))


def kernel_key(kernel: Kernel, arch: int, host: Host | None = None) -> str:
    """Changes with anything that changes the compiled code."""
    used = {f"common.scalar:{name}" for name in re.findall(r"scalar\.(\w+)", kernel.source)}
    code = _code_digest(frozenset(used | {kernel.function, *(f"common.intrinsics:{name}" for name in INTRINSICS)}))
    return hashlib.sha256(f"{arch} {_toolchain(host or Host(arch))} {code} {kernel!r}".encode()).hexdigest()[:40]


@functools.cache
def _named(fields: tuple[str, ...]) -> Callable[..., tuple[Any, ...]]:
    return namedtuple("_".join(fields), fields)  # type: ignore[misc]


def _nest(parameter: Parameter, leaf: Callable[[Any, tuple[int, ...]], Any], path: tuple[int, ...] = ()) -> Any:
    """Tuples shaped like a group, of what `leaf` makes of each parameter and its path."""
    if not isinstance(parameter, Group):
        return leaf(parameter, path)
    items = [_nest(item, leaf, (*path, index)) for index, item in enumerate(parameter.items)]
    return _named(parameter.fields)(*items) if parameter.fields and path else tuple(items)


def _constant(kernel: Kernel, parameter: Fixed | Generated) -> Any:
    return parameter.value if isinstance(parameter, Fixed) else getattr(_generated(kernel.source), parameter.name)


def resources(cubin: bytes) -> dict[str, int]:
    """What a thread uses, by cuobjdump's names: "REG" counts registers, and "STACK" the bytes that spills go to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], capture_output=True)
    return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", report.stdout.decode())}


def _types_of(parameter: Parameter) -> list[str]:
    """Of the parameters that are passed at launch."""
    if isinstance(parameter, Group):
        return [type for item in parameter.items for type in _types_of(item)]
    return [parameter.type] if isinstance(parameter, Variable) else []


@functools.cache
def _gluon_source() -> type:
    """Epilogues make their constants as Triton does, with no layout."""
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.experimental.gluon.language._semantic import GluonSemantic

    GluonSemantic.full.__defaults__ = (None,)
    return GluonASTSource


def _for_all_warps(ptx: str, kernel: Kernel) -> str:
    """One warp's program as that of all the kernel's, with what it claims. Its tensor maps were pointers."""
    (registers,) = re.findall(rf"{hopper.CLAIM} (\d+)", ptx)
    ptx = ptx.replace("%tid.x", "%laneid").replace(hopper.THREAD, "%tid.x")
    ptx = ptx.replace(".reqntid 32", f".reqntid {32 * kernel.warps}\n.maxnreg {registers}")
    ptx = ptx.replace(".visible .entry", f".extern .shared .align 1024 .b8 {hopper.POOL}[];\n.visible .entry")
    for index, type in enumerate(_types_of(kernel.parameters)):
        if type.startswith("tensormap"):
            name = f"{kernel.name}_param_{index}"
            ptx = re.sub(rf"\.param \.u64 .* {name},", f".param .align 64 .b8 {name}[128],", ptx)
            ptx = re.sub(rf"ld\.param\S+\s+(%\w+), \[{name}\];", rf"mov.b64 \1, {name}; cvta.param.u64 \1, \1;", ptx)
    return ptx


def _alone_on_an_sm(ptx: str) -> str:
    return ptx.replace(".reqntid", ".minnctapersm 1\n.reqntid")


def compile_stages(kernel: Kernel, arch: int, host: Host | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each stage's output, such as "ptx" and "cubin", and the metadata. Triton's own cache on disk is left out."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import ptx_get_version
    from triton.compiler.compiler import ASTSource, make_backend

    host = host or Host(arch)
    tool, function = assembler(host), function_of(kernel.function)
    constants, promises = {}, {}

    def describe(parameter: Variable | Fixed | Generated, path: tuple[int, ...]) -> str:
        if not isinstance(parameter, Variable):
            constants[path] = _constant(kernel, parameter)
            return "constexpr"
        if parameter.multiple > 1:
            promises[path] = [["tt.divisibility", parameter.multiple]]
        return "*i8" if parameter.type.startswith("tensormap") else parameter.type

    signature = dict(zip(kernel.parameters.fields, _nest(kernel.parameters, describe), strict=True))
    kind, count = (_gluon_source(), 1) if function.is_gluon() else (ASTSource, kernel.warps)
    source, target = kind(function, signature, constants, promises), GPUTarget("cuda", arch, 32)
    backend, context = make_backend(target), ir.context()
    version = ptx_get_version(".".join(map(str, tool.release)))
    options = backend.parse_options(
        {"num_warps": count, "num_stages": kernel.stages, "sanitize_overflow": False, "ptx_version": version}
    )
    stages: dict[str, Callable[..., Any]] = {}
    backend.add_stages(stages, options, source.language)
    assembling = make_backend(GPUTarget("cuda", tool.arch, 32))
    stages["cubin"] = functools.partial(assembling.make_cubin, opt=options, capability=host.arch)
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    outputs, metadata = {}, {"target": target, **options.__dict__}
    for name, stage in stages.items():
        module = stage(module, metadata)
        if name == "ptx" and kernel.cached:  # Triton has no option for it.
            module = module.replace("cp.async.cg.", "cp.async.ca.")
        if name == "ptx" and LOW_OCCUPANCY.value in module:
            module = _alone_on_an_sm(module)
        if name == "ptx" and function.is_gluon():
            assert not metadata["shared"], "a warp's program may not use Triton's shared memory"
            module, metadata["num_warps"] = _for_all_warps(module, kernel), kernel.warps
        outputs[name] = module
    # The assembler may spill to fit one more program on an SM. That stays only on sm_90, where it was timed.
    if arch != 90 and LOW_OCCUPANCY.value not in outputs["ptx"] and resources(outputs["cubin"]).get("STACK"):
        outputs["cubin"] = stages["cubin"](_alone_on_an_sm(outputs["ptx"]), metadata)
    return outputs, metadata


def compile_kernel(kernel: Kernel, arch: int, host: Host | None = None) -> Binary | TooLarge:
    outputs, metadata = compile_stages(kernel, arch, host)
    if (columns := metadata.get("tmem_size") or 0) > _TENSOR_MEMORY:
        return TooLarge(f"it needs {columns} columns of tensor memory")
    assert not metadata.get("global_scratch_size"), "the runtime passes no scratch memory of Triton's own"
    descriptors = tuple((entry["swizzle"], *entry["block_size"]) for entry in metadata.get("tensordesc_meta") or ())
    return Binary(bytes(outputs["cubin"]), 32 * metadata["num_warps"], metadata["shared"], descriptors)


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Inside, calling a Triton function interprets it."""
    from triton.runtime import interpreter

    def call(function: triton.JITFunction, *arguments: Any, **keywords: Any) -> Any:
        return _rewritten(function.fn)(*arguments, **keywords)

    with exclusive, np.errstate(all="ignore"):
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            scope.set_attr(triton.JITFunction, "__call__", call)
            scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
            # Releases differ in whether these two let NaN through. Kernels ask for that wherever it matters.
            for name, function in ("create_maxnumf", np.maximum), ("create_minnumf", np.minimum):
                scope.set_attr(interpreter.InterpreterBuilder, name, _binary(function))
            yield
        finally:
            scope.restore()


def _binary(function: np.ufunc) -> Callable[..., Any]:
    return lambda builder, a, b: builder.binary_op(a, b, function)


@functools.lru_cache(maxsize=2048)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    from triton.runtime.interpreter import FunctionRewriter

    return FunctionRewriter(function).rewrite_ast()


def _take_steps(descriptor: Any, steps: Sequence[int]) -> None:
    """Triton does not know that TMA can skip elements."""
    every, picks = descriptor.materialize_pointers, tuple(slice(None, None, step) for step in steps)
    descriptor.block_shape = [n * step for n, step in zip(descriptor.block_shape, steps, strict=True)]

    def picked(cells: Any) -> Any:
        return cells[picks] if isinstance(cells, np.ndarray) else type(cells)(cells.data[picks], cells.dtype)

    descriptor.materialize_pointers = lambda offsets: tuple(map(picked, every(offsets)))


def interpret(launch: Launch, values: Sequence[Any]) -> None:
    """Runs a launch inside `interpreting`. A pointer is a host address; a descriptor adds its geometry."""
    from triton.runtime import interpreter

    def tensor(type: str, value: Any) -> tl.tensor:
        dtype = tl.str_to_ty(type, None)
        stored = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}.get(type, np.uint64)
        return tl.tensor(interpreter.TensorHandle(np.array([value], stored), dtype), dtype)

    def argument(parameter: Variable | Fixed | Generated, path: tuple[int, ...]) -> Any:
        if not isinstance(parameter, Variable):
            return _constant(kernel, parameter)
        value = next(remaining)
        if found := re.fullmatch(r"tensormap<(\w+)>", parameter.type):
            return warps.Boxes._make((*value, tl.str_to_ty(found[1], None).primitive_bitwidth // 8))
        if found := re.fullmatch(r"tensordesc<(\w+)\[(.*)\]>", parameter.type):
            address, shape, strides, steps, _ = value
            descriptor = interpreter.interpreter_semantic.make_tensor_descriptor(
                tensor("*" + found[1], address),
                [tensor("i32", n) for n in shape],
                [*(tensor("i64", n) for n in strides[:-1]), tl.constexpr(1)],
                [tl.constexpr(int(n)) for n in found[2].split(",")],
            )
            if steps:
                _take_steps(descriptor.handle, steps)
            return descriptor
        assert parameter.multiple == 1 or value % parameter.multiple == 0, f"{kernel.name}: a promise is broken"
        return tensor(parameter.type, value)

    kernel, grid = launch.kernel, launch.grid
    remaining, function = iter(values), function_of(kernel.function)
    arguments = _nest(kernel.parameters, argument)
    interpreter.interpreter_builder.set_grid_dim(*grid)
    program = functools.partial(_rewritten(function.fn), *arguments)
    if function.is_gluon():
        return _interpret_warps(program, launch)
    for index in itertools.product(*map(range, grid)):
        interpreter.interpreter_builder.set_grid_idx(*index)
        program()


def _interpret_warps(program: Callable[[], None], launch: Launch) -> None:
    from unittest import mock

    from triton.runtime import interpreter

    def plain(value: Any) -> Any:
        if isinstance(value, tl.tensor):
            return value.handle.data if value.shape else value.handle.data.item()
        return tuple(map(plain, value)) if type(value) in (tuple, tl.tuple) else getattr(value, "value", value)

    def carry_out(name: str, *arguments: Any) -> tl.tensor | None:
        if (result := getattr(running[0], name)(*map(plain, arguments))) is None:
            return None
        array = np.array([result], np.int32) if isinstance(result, int) else result
        dtype = getattr(tl, array.dtype.name)
        type = tl.block_type(dtype, list(array.shape)) if array.ndim > 1 else dtype
        return tl.tensor(interpreter.TensorHandle(array, dtype), type)

    def enter(warp: warps.Warp, place: tuple[int, int]) -> None:
        running[:] = [warp]
        interpreter.interpreter_builder.set_grid_idx(*place, 0)

    running: list[warps.Warp] = []
    names = [name for name in vars(warps.Warp) if not name.startswith("_")]
    with mock.patch.dict(vars(hopper), {name: functools.partial(carry_out, name) for name in names}):
        warps.run(program, launch, enter)
