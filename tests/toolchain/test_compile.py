"""Every kernel family compiles for each GPU generation, to the instructions that its speed depends on."""

import functools
import importlib
import pkgutil
import re
from dataclasses import replace

import numpy as np
import pytest
import triton

import weldnn.kernels
from tests.harness import Case
from tests.kernels import test_fused_layers as fused
from tests.kernels.eight_bits import FP8, STEP, layer, quantized
from tests.kernels.test_families import ALONE
from tests.kernels.test_recurrent import Layer
from weldnn.compiler import fusion, planner
from weldnn.compiler.assemble import Assembly, Choice
from weldnn.graph.elements import FP16
from weldnn.graph.ops.preprocessing import COLUMNS, ReadPictures
from weldnn.kernels.common.call import Target
from weldnn.kernels.conv.problem import ConvConfig, WgmmaConfig
from weldnn.plan.cards import CARDS
from weldnn.toolchain import triton_internals
from weldnn.tuning import trial

SHARED_MEMORY = {arch: CARDS[arch].shared_memory for arch in (75, 80, 90, 100, 120)}
WITH_TENSOR_CORES = [arch for arch in SHARED_MEMORY if Target(arch).tensor_cores]
TESTED_ELSEWHERE = "detection", "indexing.gather", "indexing.scatter", "matmul.attention", "reduction.scan"
"""Modules of detection, indexing and attention kernels, which are compiled beside their operators' tests."""


def conv(t):
    return t.activation(t.conv(t.x(8, 64, 28, 28), t.w(64, 64, 3, 3), t.w(64), padding=1), "swish")


def eight_bits(t, dtype=np.int8):
    x = quantized(t, t.x(8, 64, 28, 28), STEP, 0, dtype)
    return layer(t, x, (64, 64, 3, 3), dtype=dtype, residual=x)


def pictures(t, cubic=False, rounded=False):
    return t.apply(
        ReadPictures((32, 32), cubic or not rounded, 0, False, cubic, rounded), t.cast(t.x(2, COLUMNS), "int64")
    )


TILE = ConvConfig(64, 64, 32, 4, 3)
SAMPLES = {
    # The kernel, a graph that launches it, the precision, and a configuration or None for the untuned one.
    "conv fp16": ("conv", conv, "fp16", TILE),
    "conv bf16 split": ("conv", conv, "bf16", TILE._replace(split_k=2)),
    "conv fp32": ("conv", conv, "fp32", TILE),
    "conv tf32": ("conv", conv, "tf32", TILE),
    "conv_tma": ("conv_tma", conv, "fp16", TILE._replace(box=(1, 8, 8))),
    "conv_tma in parts": ("conv_tma", conv, "fp16", TILE._replace(rows=80, box=(1, 4, 20))),
    "conv int8": ("conv", eight_bits, "fp16", TILE._replace(depth=64)),
    "conv_tma int8": ("conv_tma", eight_bits, "fp16", TILE._replace(depth=64, box=(1, 8, 8))),
    "conv fp8": ("conv", lambda t: eight_bits(t, FP8), "fp16", TILE._replace(depth=64)),
    "wgmma": ("conv_wgmma", lambda t: t.transpose(conv(t), (0, 2, 3, 1)), "fp16", None),
    "wgmma in turns": ("conv_wgmma", conv, "tf32", WgmmaConfig((1, 4, 28), 2, 64, 32, 2, 1, 2, 2, 6, paired=True)),
    "wgmma int8": (
        "conv_wgmma",
        lambda t: t.transpose(eight_bits(t), (0, 2, 3, 1)),
        "fp16",
        WgmmaConfig((1, 8, 8), 1, 64, 64, 1, 1, 1, 2, 6, True, 2),
    ),
    "wgmma fp8": ("conv_wgmma", lambda t: eight_bits(t, FP8), "fp16", None),
    "fused wgmma stem": ("conv_stem", fused.stem_of_bytes, "bf16", None),
    "fused wgmma stem int8": ("conv_stem", fused.eight_bit_stem, "fp16", None),
    "fused chain": ("chain", fused.bottleneck, "fp16", None),
    "fused chain int8": ("chain", fused.eight_bit_bottleneck, "fp16", None),
    "fused chain fp8": ("chain", fused.fp8_between_blocks, "fp16", None),
    "fused separable": ("separable", fused.inverted, "bf16", None),
    "fused conv_pool": ("conv_pool", fused.eight_bit_stem, "fp16", None),
    "fused load": ("conv", fused.preactivation, "fp16", None),
    "int8 of two numbers": ("rowwise", lambda t: quantized(t, t.softmax(t.x(1, 2)), STEP), "fp32", None),
    "fp8 of two numbers": ("rowwise", lambda t: quantized(t, t.softmax(t.x(1, 2)), STEP, 0, FP8), "fp32", None),
    "integer matmul": ("matmul", ALONE["integer matmul"], "fp32", None),
    "depthwise": ("depthwise", lambda t: t.conv(t.x(1, 32, 8, 8), t.w(32, 1, 3, 3), groups=32), "fp16", None),
    "matmul": ("matmul", lambda t: t.matmul(t.x(2, 64, 64), t.x(2, 64, 64)), "fp16", None),
    "pointwise": ("pointwise", lambda t: t.activation(t.x(64, 512) + t.x(512), "mish"), "fp32", None),
    "pool": ("pool", lambda t: t.max_pool(t.x(1, 32, 8, 8), 2, return_indices=True), "fp32", None),
    "reduce": ("reduce", lambda t: t.reduce(t.x(2, 100_000), "sum", [1]), "fp32", None),
    "arg_extreme": ("arg_extreme", ALONE["argmin of integers"], "fp32", None),
    "moments": ("moments", lambda t: t.mvn(t.x(1, 2, 300, 300)), "fp32", None),
    "two_pass_norm": ("two_pass_norm", lambda t: t.mvn(t.x(4, 64, 64, 64)), "fp32", None),
    "read_pictures cubic": ("read_pictures", lambda t: pictures(t, cubic=True, rounded=True), "fp16", None),
    "read_pictures in fixed point": ("read_pictures", lambda t: pictures(t, rounded=True), "fp16", None),
    "read_pictures": ("read_pictures", pictures, "fp16", None),
    "recurrent": ("recurrent", Layer("LSTM", 96), "fp16", None),
    "resample": ("resample", ALONE["constant padding"], "fp32", None),
    "rowwise": ("rowwise", ALONE["softmax"], "fp32", None),
    "softmax mean": ("row_statistic", lambda t: t.matmul(t.softmax(t.x(64, 16)), t.w(16, 1)), "fp16", None),
    "unpool_windows": ("unpool_windows", ALONE["unpool any indices"], "fp32", None),
    "any_set": ("any_set", ALONE["unpool any indices"], "fp32", None),
    "unpool_anywhere": ("unpool_anywhere", ALONE["unpool any indices"], "fp32", None),
}


def compile_all(kernels, arch):
    with triton_internals.exclusive:
        return [triton_internals.compile_stages(kernel, arch) for kernel in kernels]


@functools.cache
def ptx(sample, arch):
    name, draw, precision, config = SAMPLES[sample]
    target = Target(arch, shared_memory=SHARED_MEMORY[arch])
    lowered = (draw if isinstance(draw, Case) else Case(draw)).lower(precision, target)
    if sample.startswith("fused"):
        offers = [one.work for one in fusion.offers(lowered.apart, target)]
        own = [work for work in offers if work.task.call(work.task.untuned(target)).function.__name__ == name]
        lowered = replace(lowered, work=[max(own, key=lambda work: len(work.label))])
    choices = planner.untuned(lowered, target)
    assembly = Assembly()
    for work, choice in zip(lowered.work, [*choices[:-1], Choice(config) if config else choices[-1]], strict=True):
        assembly.add(work, choice)
    compiled = compile_all({launch.kernel for launch in assembly.launches if launch.kernel.name == name}, arch)
    assert compiled, f"the graph does not launch {name}"
    for outputs, metadata in compiled:
        assert bytes(outputs["cubin"]).startswith(b"\x7fELF")
        assert metadata["shared"] <= target.shared_memory
        assert not metadata.get("global_scratch_size")
    return "".join(outputs["ptx"] for outputs, _ in compiled)


COPY = r"cp\.async\.c[ag]\.shared\.global\S* \[[^]]*\], \[[^]]*\], (\w+)"


def products(code):
    return re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", code)


def is_for(sample, arch):
    oldest = 90 if "tma" in sample else 89 if "fp8" in sample else 80 if "fused" in sample else 0
    return arch == 90 if "wgmma" in sample else arch >= oldest


@pytest.mark.parametrize(("sample", "arch"), [(s, arch) for s in SAMPLES for arch in SHARED_MEMORY if is_for(s, arch)])
def test_it_compiles_without_float_atomics(sample, arch):
    code = ptx(sample, arch)
    assert f".target sm_{arch}" in code
    assert not re.findall(r"\b(?:atom|red)\.\S*\.b?f(?:16|32|64)", code)
    assert ("griddepcontrol.wait" in code) == (arch >= 90)


@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
def test_products_use_the_tensor_cores(arch):
    for sample in "conv fp16", "conv bf16 split", "matmul":
        assert products(ptx(sample, arch)), sample
    once, thrice = products(ptx("conv tf32", arch)), products(ptx("conv fp32", arch))
    assert once and all("tf32" in instruction for instruction in once + thrice)
    assert len(thrice) == 3 * len(once) or (arch == 100 and len(thrice) > len(once))


@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
def test_eight_bits_use_their_own_instructions_and_wide_loads(arch):
    for sample, type in [("conv int8", "s8|i8"), ("conv fp8", "e4m3|f8")][: 1 + (arch >= 89)]:
        found = products(code := ptx(sample, arch))
        assert found and all(re.search(type, instruction) for instruction in found), sample
        assert {int(size, 0) for size in re.findall(COPY, code)} == {16}, sample


@pytest.mark.parametrize("arch", [90, 100, 120])
@pytest.mark.parametrize("sample", ["conv fp8", "fused chain fp8"])
def test_fp8_is_rounded_in_whole_words(sample, arch):
    """ptxas 12 loses a pair that is both packed into a word and used elsewhere, so no pair may outlive its packing."""
    assert set(re.findall(r"cvt\S*\.e4m3x2\.f32\s+([^,]+),", ptx(sample, arch))) == {"low", "high"}


@pytest.mark.parametrize("sample", ["conv fp16", "conv bf16 split", "conv fp32", "conv tf32", "matmul"])
def test_products_without_tensor_cores_are_summed_in_float32(sample):
    code = ptx(sample, 75)
    assert not products(code)
    assert set(re.findall(r"\bfma\S*", code)) == {"fma.rn.f32"}


@pytest.mark.parametrize("arch", WITH_TENSOR_CORES)
def test_an_aligned_convolution_copies_16_bytes_at_a_time(arch):
    for sample in "conv fp16", "conv tf32", "conv fp32":
        sizes = re.findall(COPY, ptx(sample, arch))
        assert {int(size, 0) for size in sizes} == {16}, sample


@pytest.mark.parametrize("arch", [90, 100, 120])
def test_tiles_are_loaded_by_tma(arch):
    code = ptx("conv_tma", arch)
    assert "cp.async.bulk.tensor.4d" in code and products(code)


@pytest.mark.parametrize("sample", ["wgmma", "wgmma int8", "fused wgmma stem", "fused wgmma stem int8"])
def test_specialised_warps_store_whole_runs_and_have_their_tensor_maps(sample):
    code = ptx(sample, 90)
    assert re.search(r"st\.global\.v[24]\.b32", code) and not re.search(r"st\.global\.b(8|16)", code)
    assert code.count("cvta.param") >= code.count(".param .align 64 .b8") > 0


@pytest.mark.parametrize(("sample", "spends"), [("reduce", True), ("softmax mean", True), ("pool", False)])
def test_only_kernels_that_ask_may_spend_registers(sample, spends):
    assert ptx(sample, 90).count(".minnctapersm 1") == spends


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_tuners_comparison_compiles(arch):
    ((outputs, _),) = compile_all([trial.comparison(FP16, 1000).launch.kernel], arch)
    assert bytes(outputs["cubin"]).startswith(b"\x7fELF")


def test_a_remainder_is_not_taken_from_a_rounded_quotient():
    ((outputs, _),) = compile_all(Case(lambda t: t.map("fmod", t.x(8), t.x(8))).plan().kernels, 90)
    assert " frem " not in outputs["llir"]


def test_no_kernel_is_left_out():
    launched = {trial.comparison(FP16, 1).launch.kernel.name} | {name for name, *_ in SAMPLES.values()}
    kernels = set()
    for module in pkgutil.walk_packages(weldnn.kernels.__path__, "weldnn.kernels."):
        if not module.name.removeprefix("weldnn.kernels.").startswith((*TESTED_ELSEWHERE, "common")):
            found = importlib.import_module(module.name)
            for name, function in vars(found).items():
                is_own = isinstance(function, triton.JITFunction) and function.__module__ == found.__name__
                if is_own and function.arg_names[:1] == ["schedule"] and not name.startswith("_"):
                    kernels.add(name)
    assert kernels == launched
