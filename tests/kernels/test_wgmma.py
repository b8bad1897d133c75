"""The convolution with specialised warps. A GPU of few SMs makes small layers take the forms of large ones."""

import itertools
import random

import numpy as np
import pytest

import weldnn
from tests.harness import Case, Forced, assert_close
from tests.kernels.eight_bits import FP8, STEP, assert_near_in_fp8, assert_within_a_step, layer, quantized, weights
from tests.kernels.test_configs import CONVS, residual
from tests.kernels.test_random_layers import SEEDS
from tests.passes.test_random_graphs import WIDE
from tests.stand_in.product import specialise_warps
from tests.toolchain.test_compile import compile_all
from weldnn.compiler import planner
from weldnn.compiler.assemble import Choice
from weldnn.graph.evaluate import evaluate
from weldnn.graph.scalar import FUNCTIONS
from weldnn.kernels.conv.extents import Extents
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.wgmma import search

LAYERS = CONVS | {
    "deep": residual((1, 192, 6, 7), (32, 192, 3, 3), (1, 32, 6, 7), padding=1),
    "deep and wide": residual((3, 256, 9, 11), (128, 256, 3, 3), (3, 128, 9, 11), padding=1),
    "deep 1x1": residual((5, 264, 9, 8), (192, 264, 1, 1), (5, 192, 9, 8)),
    "large": residual((2, 32, 19, 21), (64, 32, 3, 3), (2, 64, 19, 21), padding=1),
    "5x5 3-D": residual((2, 16, 2, 5, 4), (16, 16, 2, 5, 5), (2, 16, 1, 5, 4), padding=[0, 2, 2]),
    "1-D dilated": residual((2, 24, 70), (32, 24, 3), (2, 32, 70), padding=4, dilation=4),
    "4x6 strided": residual((2, 16, 12, 18), (32, 16, 4, 6), (2, 32, 6, 5), stride=(2, 3), padding=1),
    "computed weights": lambda t: t.conv(t.x(2, 16, 5, 7), t.x(32, 16, 3, 3) * 0.125, padding=1),
}
FORMS = [
    # A layer, its precision, the GPU's SMs, and what the configuration must have.
    ("residual", "fp16", 2, {"halo": 0, "split_k": 1}),
    ("residual", "fp16", 8, {"halo": 1, "split_k": 3}),
    ("residual", "bf16", 2, {"halo": 2, "groups": 2}),
    ("residual", "tf32", 8, {"halo": 2, "split_k": 2}),
    ("residual 1x1", "fp16", 2, {"teams": 2, "resident": True}),
    ("deep", "fp16", 8, {"split_k": 8}),
    ("deep and wide", "fp16", 2, {"halo": 2, "resident": False, "teams": 2, "columns": 128}),
    ("deep and wide", "fp16", 2, {"halo": 1, "paired": True, "groups": 2}),
    ("deep 1x1", "fp16", 2, {"paired": True, "teams": 2, "columns": 192}),
    ("deep 1x1", "tf32", 3, {"teams": 3, "columns": 96}),
    ("deep 1x1", "fp16", 2, {"together": 2}),
    ("large", "fp16", 2, {"halo": 2, "teams": 3, "blocks": 2}),
    ("large", "fp16", 2, {"halo": 1, "groups": 3}),
    ("3x3", "fp16", 1, {"teams": 2}),
    ("5x5 3-D", "fp16", 2, {"halo": 2}),
    ("5x5 3-D", "fp16", 4, {"halo": 1, "split_k": 4}),
    ("1-D dilated", "fp16", 2, {"halo": 2}),
    ("asymmetric dilated", "fp16", 2, {"halo": 2}),
    ("same lower", "fp16", 2, {}),
    ("padding past the window", "fp16", 2, {"halo": 2}),
    ("strided", "fp16", 8, {"split_k": 4}),
    ("4x6 strided", "fp16", 2, {"halo": 2}),
    ("strided 3-D", "fp16", 2, {}),
    ("transposed", "fp16", 2, {"halo": 2}),
    ("projection shortcut", "fp16", 3, {"split_k": 3}),
    ("projection shortcut", "tf32", 2, {"split_k": 1}),
    ("computed weights", "fp16", 2, {}),
]


def configs_of(forced):
    """Of the last convolution."""
    if forced.target.arch != 90:
        pytest.skip("only compute capability 9.0 has wgmma")
    *_, task = (work.task for work in forced.lowered.work if isinstance(work.task, Convolution))
    return task, sorted(set(search.configs(Extents.of(task.problem), forced.target)))


@pytest.mark.parametrize(("name", "precision", "sms", "form"), FORMS, ids=lambda value: str(value).replace(" ", "_"))
def test_each_form(kernel_device, name, precision, sms, form):
    forced = Forced(Case(LAYERS[name]), kernel_device, precision, sms=sms)
    task, configs = configs_of(forced)
    fitting = [config for config in configs if form.items() <= config._asdict().items()]
    forced.check(task, Choice(fitting[-1], specialized=FORMS.index((name, precision, sms, form)) % 2 == 0))


@pytest.mark.parametrize("seed", WIDE)
def test_any_form(cuda, seed):
    draw = random.Random(seed)
    name, precision, sms, _ = draw.choice(FORMS)
    forced = Forced(Case(LAYERS[name]), cuda, precision, sms=draw.choice([sms, 3, 6, 132]))
    task, configs = configs_of(forced)
    forced.check(task, Choice(draw.choice(configs), specialized=seed % 2 == 0), runs=2)


def random_axis(draw, most_taps, longest):
    """Its size, taps, stride, dilation and padding."""
    taps, stride, dilation = draw.randint(1, most_taps), draw.choice([1, 1, 2, 2, 3, 4]), draw.choice([1, 1, 1, 2, 3])
    span = (taps - 1) * dilation + 1
    padding = draw.randint(0, span), draw.randrange(span)
    return max(draw.randint(1, longest), span - sum(padding)), taps, stride, dilation, padding


@pytest.mark.parametrize("seed", SEEDS)
def test_any_window_on_a_slice_of_channels(kernel_device, seed):
    draw = random.Random(seed)
    limits = draw.choice([[(7, 100)], [(4, 14), (6, 14)], [(6, 14), (4, 14)], [(3, 5)] * 3])
    sizes, taps, strides, dilations, padding = zip(*(random_axis(draw, *limit) for limit in limits), strict=True)
    channels, filters = draw.choice([16, 24, 40, 72]), draw.choice([16, 21, 48, 64, 100, 136])

    def layers(t):
        x = t.slice(t.mix(t.x(draw.randint(1, 3), 8, *sizes), 8, 8 + channels, len(sizes)), 1, 8, None)
        return t.conv(x, t.w(filters, channels, *taps), stride=strides, dilation=dilations, padding=padding)

    forced = Forced(Case(layers), kernel_device, draw.choice(["fp16", "bf16", "tf32"]), sms=draw.choice([2, 3, 6, 12]))
    task, configs = configs_of(forced)
    halo = draw.choice(sorted({config.halo for config in configs}))
    forced.check(task, Choice(draw.choice([config for config in configs if config.halo == halo]), seed % 2 == 0))


@pytest.mark.parametrize("dtype", [np.int8, FP8])
def test_a_projection_in_eight_bits_keeps_its_sums_apart(kernel_device, dtype):
    def draw(b):
        x = quantized(b, b.x(1, 64, 7, 9), STEP, 0, dtype)
        y = layer(b, x, (64, 64, 3, 3), 0, dtype, residual=b.conv(x, weights(b, (64, 64, 1, 1), dtype)))
        return b.transpose(y, (0, 2, 3, 1))

    forced = Forced(case := Case(draw), kernel_device, "fp16", sms=3)
    task, configs = configs_of(forced)
    reference = evaluate(case.graph, case.feeds, np.float64)
    for config in {config.split_k: config for config in configs if config.columns == 64}.values():
        with forced.program(forced.choices(task, Choice(config))) as program:
            if dtype == FP8:
                assert_near_in_fp8(program.run(case.feeds), reference, kernel_device, str(config))
            else:
                assert_within_a_step(program.run(case.feeds), reference, str(config))


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_every_function_compiles_in_its_epilogue(dtype):
    """Gluon wants a layout for each tile, which constants and single numbers must take from their neighbours."""
    names = [name for name, function in FUNCTIONS.items() if np.dtype(dtype).kind in function.kinds]

    def draw(t):
        y = t.cast(t.conv(t.x(2, 16, 5, 7), t.w(32, 16, 1, 1)) * t.x(2, 1, 5, 7), dtype)
        others = itertools.cycle([t.given(np.ones(1, dtype)), t.constant(np.ones(1, dtype)), y])
        for name in names:
            operands = {1: (y,), 2: (y, next(others)), 3: (t.map("equal", y, y), next(others), next(others))}
            y = t.cast(t.map(name, *operands[FUNCTIONS[name].arity]), dtype)
        return y

    kernels = [kernel for kernel in Case(draw).plan("fp16").kernels if kernel.name == "conv_wgmma"]
    assert kernels and compile_all(kernels, 90)


def test_a_stem_compiles_with_single_numbers_on_both_sides():
    case = Case(lambda t: t.conv(t.x(1, 3, 64, 64) * t.x(1) + 2, t.w(32, 3, 3, 3), stride=2, padding=1) * t.x(1) + 2)
    (kernel,) = case.plan("fp16").kernels
    assert kernel.name == "conv_stem" and compile_all([kernel], 90)


def test_a_launchs_clusters_boxes_and_memory_reach_the_driver_and_are_saved(gpu, monkeypatch, tmp_path):
    specialise_warps(monkeypatch)
    case = Case(LAYERS["deep"])
    assert any(launch.cluster and launch.shared for launch in case.plan("fp16").launches)
    with weldnn.load(case.graph, device=gpu, precision="fp16") as net:
        assert_close(results := net.run(case.feeds), case.graph, case.feeds, "fp16")
        net.save(tmp_path / "net.weldnn")
    monkeypatch.setattr(planner, "lower", lambda *_: pytest.fail("the saved plan was not taken"))
    with weldnn.load(tmp_path / "net.weldnn", device=gpu) as net:
        np.testing.assert_equal(net.run(case.feeds), results)


def test_a_layer_whose_tiles_its_reciprocals_cannot_count_takes_another_kernel():
    def draw(t, length):
        return t.conv(t.given(np.broadcast_to(np.float32(0), (1, 16, length))), t.w(16, 16, 3), padding=1)

    assert "conv_wgmma" in Case(lambda t: draw(t, 1 << 20)).kernels("fp16")
    assert "conv_wgmma" not in Case(lambda t: draw(t, 1 << 23)).kernels("fp16")
