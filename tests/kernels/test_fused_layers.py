"""Several layers in one launch, against the reference."""

import numpy as np
import pytest

from tests.harness import Case, Forced, assert_close
from tests.kernels.eight_bits import (
    FP8,
    STEP,
    assert_near_in_fp8,
    assert_within_a_step,
    layer,
    quantized,
    skip_without_fp8,
    weights,
)
from weldnn.compiler import fusion
from weldnn.compiler.assemble import Choice
from weldnn.graph.evaluate import evaluate
from weldnn.kernels.conv.stem import Stem
from weldnn.runtime.gpu import Gpu


def conv(b, x, channels, filters, size=1, activation="relu", residual=None, **options):
    w = b.w(filters, channels // options.get("groups", 1), size, size)
    y = b.conv(x, w, b.w(filters), **{"padding": size // 2} | options)
    return b.activation(y if residual is None else y + residual, activation)


def start(b, channels, size=(9, 8)):
    return b.mix(b.x(2, 8, *size), 8, channels)


def bottleneck(b, narrow=32, wide=128):
    x = start(b, wide)
    y = conv(b, conv(b, conv(b, x, wide, narrow), narrow, narrow, 3), narrow, wide, residual=x)
    return y, conv(b, conv(b, y, wide, narrow), narrow, 8, 3)


def projected(b):
    x = start(b, 40, (11, 12))
    y = conv(b, conv(b, x, 40, 24), 24, 24, 3, stride=2)
    y = conv(b, y, 24, 72, residual=b.conv(x, b.w(72, 40, 1, 1), stride=2))
    return conv(b, conv(b, y, 72, 16), 16, 8, 3)


def inverted(b, stride=1, narrow=16, wide=96):
    x = start(b, narrow)
    y = conv(b, conv(b, x, narrow, wide, activation="clip"), wide, wide, 3, "clip", stride=stride, groups=wide)
    return b.mix(conv(b, y, wide, narrow, activation="identity", residual=x if stride == 1 else None), narrow)


def between_blocks(b):
    """With few pixels, several programs share the second layer's filters, and each needs the first's residual."""
    x = start(b, 24, (5, 5))
    return conv(b, conv(b, conv(b, conv(b, x, 24, 24, 3), 24, 24, residual=x), 24, 160), 160, 8, 3)


def stem(b, size=7, stride=2, window=3, padding=1, picture=(21, 30), filters=24, **pooling):
    y = conv(b, b.x(2, 3, *picture), 3, filters, size, stride=stride)
    return conv(b, b.max_pool(y, window, stride=2, padding=padding, **pooling), filters, 8, 3)


def stem_of_bytes(b):
    x = b.cast(b.given(b.random.integers(0, 256, (2, 18, 20, 3), np.uint8)), np.float32)
    x = (b.transpose(x, (0, 3, 1, 2)) - np.float32([[[120]], [[110]], [[100]]])) * np.float32(1 / 64)
    return conv(b, conv(b, x, 3, 48, 6, stride=2, padding=2), 48, 8, 3)


def preactivation(b):
    x = b.concat([start(b, 24), start(b, 16)], 1)
    y = b.activation(x * b.w(40)[:, None, None] + b.w(40)[:, None, None], "relu")
    return conv(b, conv(b, y, 40, 16), 16, 8, 3), conv(b, x, 40, 8, 3)


def gated(b):
    x = start(b, 20)
    return conv(b, x * b.activation(b.mix(b.global_pool(x, "mean"), 20, 20), "sigmoid"), 20, 16)


CASES = {
    "bottleneck": (bottleneck, {"Chain"}),
    "ragged bottleneck": (lambda b: bottleneck(b, 20, 75), {"Chain"}),
    "projection": (projected, {"Chain"}),
    "between blocks": (between_blocks, {"Chain"}),
    "one pixel": (lambda b: b.conv(b.x(1, 7, 1), b.w(3, 7, 5), padding=3), set()),
    "inverted residual": (inverted, {"Separable"}),
    "strided inverted residual": (lambda b: inverted(b, 2, 24, 76), {"Separable"}),
    "stem": (stem, {"PooledConvolution"}),
    "wide stem": (lambda b: stem(b, picture=(6, 270), padding=0, ceil_mode=True), {"PooledConvolution"}),
    "small stem": (lambda b: stem(b, 3, 1, 2, 0, (9, 13), 70), {"PooledConvolution", "Convolution"}),
    "converted input": (lambda b: conv(b, b.x(2, 3, 9, 10), 3, 16, 3, stride=2), {"Convolution"}),
    "pooled stem": (lambda b: stem(b, picture=(33, 30), filters=64), {"Stem"}),
    "stem pooled by twos": (lambda b: stem(b, 3, 2, 2, 0, (9, 38), 32, ceil_mode=True), {"Stem"}),
    "stem of odd taps": (lambda b: conv(b, b.x(2, 1, 11, 40), 1, 21, 5, "swish", stride=(1, 2)), {"Stem"}),
    "stem of bytes": (stem_of_bytes, {"Stem"}),
    "eight channels": (lambda b: conv(b, x := start(b, 8, (11, 19)), 8, 8, 3, residual=x), {"Stem"}),
    "preactivation": (preactivation, {"Convolution"}),
    "gate": (gated, {"Convolution"}),
}


def stems(forced):
    """The one that fuses most comes last."""
    offers = [one for one in forced.lowered.fusions if isinstance(one.work.task, Stem)]
    return sorted(offers, key=lambda one: one.stop - one.start)


def each_fused(case, device, wanted):
    """The results with each fusion on offer, and no other. The interpreter is slow at stems, and takes one."""
    forced = Forced(case, device, "fp16")
    if not forced.target.tensor_cores:
        pytest.skip("layers are fused only for the tensor cores")
    left_out = [] if device == "cuda" else stems(forced)[: -1 if "Stem" in wanted else None]
    for one in (one for one in forced.lowered.fusions if not any(one is other for other in left_out)):
        forced.fuse(one)
        task = one.work.task
        config = max(task.configs(forced.target)) if isinstance(task, Stem) else task.untuned(forced.target)
        with forced.program(forced.choices(task, Choice(config))) as program:
            yield one, program.run(case.feeds)


def on_offer(kinds, device):
    """Stems are for one generation."""
    return kinds - {"Stem"} if device == "cuda" and Gpu.get(0).arch != 90 else kinds


@pytest.mark.parametrize("name", CASES)
def test_each_fusion_gives_the_layers_results(kernel_device, name):
    case, kinds = Case(CASES[name][0]), set()
    for one, results in each_fused(case, kernel_device, CASES[name][1]):
        assert_close(results, case.graph, case.feeds, "fp16", one.work.label)
        kinds.add(type(one.work.task).__name__)
    assert on_offer(CASES[name][1], kernel_device) <= kinds


@pytest.mark.parametrize(("name", "precision"), [("pooled stem", "fp16"), ("stem of odd taps", "bf16")])
def test_a_stems_programs_take_several_tiles(kernel_device, name, precision):
    forced = Forced(Case(CASES[name][0]), kernel_device, precision, sms=1)
    if forced.target.arch != 90:
        pytest.skip("only compute capability 9.0 has wgmma")
    forced.fuse(one := stems(forced)[-1])
    for config in {config.rows: config for config in one.work.task.configs(forced.target)}.values():
        forced.check(one.work.task, Choice(config._replace(spread=3), specialized=config.rows == 256))


def eight_bit_bottleneck(b, dtype=np.int8):
    zero = 0 if dtype == FP8 else -128
    x = quantized(b, b.x(2, 48, 9, 8), STEP, zero, dtype)
    y = layer(b, layer(b, x, (32, 48, 1, 1), 0, dtype), (32, 32, 3, 3), zero, dtype)
    y = layer(b, y, (80, 32, 1, 1), zero, dtype, residual=b.conv(x, weights(b, (80, 48, 1, 1), dtype)))
    return [b.transpose(x, (0, 2, 3, 1)) for x in (y, layer(b, y, (32, 80, 1, 1), 0, dtype))]


def fp8_between_blocks(b):
    """As in ResNet-50: the block's result is stored for the next shortcut, and also multiplied in the same launch."""
    x = quantized(b, b.x(2, 256, 9, 8), STEP, 0, FP8)
    for _ in range(2):
        y = layer(b, layer(b, x, (64, 256, 1, 1), dtype=FP8), (64, 64, 3, 3), dtype=FP8)
        x = layer(b, y, (256, 64, 1, 1), dtype=FP8, residual=x)
    return b.transpose(x, (0, 2, 3, 1))


def eight_bit_inverted(b):
    y = layer(b, quantized(b, start(b, 32), STEP, 5), (96, 32, 1, 1), -128)
    y = layer(b, layer(b, y, (96, 1, 3, 3), -100, groups=96, stride=2), (16, 96, 1, 1), activation="identity")
    return b.transpose(y, (0, 2, 3, 1))


def eight_bit_stem(b, dtype=np.int8):
    y = quantized(b, conv(b, b.x(1, 3, 20, 24), 3, 32, 7, stride=2), STEP, 0 if dtype == FP8 else -128, dtype)
    return layer(b, b.max_pool(y, 3, stride=2, padding=1), (16, 32, 3, 3), 0, dtype)


EIGHT_BITS = {
    "bottleneck": (eight_bit_bottleneck, {"Chain"}),
    "fp8 bottleneck": (lambda b: eight_bit_bottleneck(b, FP8), {"Chain"}),
    "fp8 between blocks": (fp8_between_blocks, {"Chain"}),
    "inverted residual": (eight_bit_inverted, {"Separable"}),
    "stem": (eight_bit_stem, {"PooledConvolution", "Stem"}),
    "fp8 stem": (lambda b: eight_bit_stem(b, FP8), {"PooledConvolution", "Stem"}),
}


@pytest.mark.parametrize("name", EIGHT_BITS)
def test_each_fusion_in_eight_bits_gives_what_the_layers_give_apart(kernel_device, name):
    if "fp8" in name:
        skip_without_fp8(kernel_device)
    case, kinds = Case(EIGHT_BITS[name][0]), set()
    forced = Forced(case, kernel_device, "fp16")
    with forced.program(forced.choices(object())) as program:
        apart = program.run(case.feeds)
    reference = evaluate(case.graph, case.feeds, np.float64)
    for one, results in each_fused(case, kernel_device, EIGHT_BITS[name][1]):
        if "fp8" in name:
            assert_near_in_fp8(results, reference, kernel_device, one.work.label)
            for key, expected in reference.items():
                own, baseline = (np.abs(y[key] - expected).mean() for y in (results, apart))
                assert own <= 2 * baseline + np.abs(expected).mean() / 256, one.work.label
        else:
            assert_within_a_step(results, apart, one.work.label)
        kinds.add(type(one.work.task).__name__)
    assert on_offer(EIGHT_BITS[name][1], kernel_device) <= kinds


def test_a_layer_that_reads_an_earlier_ones_result_twice_stays_apart():
    def draw(b):
        x = conv(b, start(b, 16), 16, 16, 3)
        return conv(b, conv(b, x, 16, 16, residual=x), 16, 8, 3)

    lowered = Forced(Case(draw), "interpret", "fp16").lowered
    assert not any("3x3" in one.work.label.split(", conv")[0] for one in lowered.fusions)


def test_untuned_layers_are_fused_where_memory_bounds_them():
    def draw(b, batch):
        x = b.mix(b.given(np.zeros((batch, 8, 56, 56), np.float32)), 8, 256)
        y = conv(b, conv(b, conv(b, x, 256, 64), 64, 64, 3), 64, 256, residual=x)
        return conv(b, conv(b, y, 256, 64), 64, 256, 3, residual=y)

    assert "chain" in Case(lambda b: draw(b, 64)).kernels("fp16")
    assert "chain" not in Case(lambda b: draw(b, 64)).kernels("fp32")


def test_the_cheapest_fusions_are_taken():
    lowered = Forced(Case(bottleneck), "interpret", "fp16").lowered
    longest = max(lowered.fusions, key=lambda one: one.stop - one.start)
    assert (
        fusion.cheapest(lowered.apart, lowered.fusions, lambda work: 1 + 9 * work.label.count("conv") ** 2)
        == lowered.apart
    )
    works = fusion.cheapest(lowered.apart, [longest], lambda work: 1)
    assert [id(work) for work in works] == list(
        map(id, [*lowered.apart[: longest.start], longest.work, *lowered.apart[longest.stop :]])
    )
