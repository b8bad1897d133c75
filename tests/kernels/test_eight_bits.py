"""Quantised layers on the integer and fp8 tensor cores, against their definition in floats."""

import numpy as np
import pytest

from tests.harness import Case, Forced
from tests.kernels.eight_bits import FP8, STEP, assert_within_a_step, layer, quantized, skip_without_fp8, weights
from weldnn import ModelError
from weldnn.compiler.assemble import Choice
from weldnn.compiler.rules import takes_epilogue
from weldnn.graph.evaluate import evaluate
from weldnn.graph.ops.fused import Narrow, anchor_of
from weldnn.graph.options import Options
from weldnn.kernels.common.call import Target
from weldnn.kernels.conv.implicit_gemm import Convolution
from weldnn.kernels.conv.problem import ConvConfig
from weldnn.passes import for_kernels


def given(b, channels=32, zero=0, dtype=np.int8, size=(7, 6)):
    return quantized(b, b.x(2, channels, *size), STEP, zero, dtype)


def projection(b, dtype=np.int8):
    wide = given(b, 48, dtype=dtype, size=(13, 11))
    shortcut = b.conv(wide, weights(b, (40, 48, 1, 1), dtype), b.w(40), stride=2)
    return layer(b, given(b, dtype=dtype), (40, 32, 1, 1), dtype=dtype, residual=shortcut)


def joined(b):
    x = given(b, zero=130, dtype=np.uint8)
    parts = [b.max_pool(x, 3, stride=1, padding=1), b.slice(x, 1, 16, 32)]
    return layer(b, b.pad(b.concat(parts, 1), [(0, 0), (0, 0), (1, 0), (0, 2)]), (16, 48, 1, 1))


def requantized_parts(b):
    parts = [layer(b, given(b), (16, 32, 1, 1)), quantized(b, b.x(2, 16, 7, 6), STEP / 3, 5)]
    return quantized(b, b.concat(parts, 1), STEP, -20)


def dense(b, zero=0):
    y = b.matmul(quantized(b, b.x(3, 5, 70), STEP, zero), weights(b, (70, 24), axis=1))
    return quantized(b, y + b.w(24), STEP)


def of_two_tensors(b):
    left, right = quantized(b, b.x(2, 9, 40), STEP, 7), quantized(b, b.x(2, 40, 11), STEP / 2, 140, np.uint8)
    return quantized(b, b.matmul(left, right) * 0.2, STEP)


def transposed(b):
    y = b.conv_transpose(given(b, zero=-9), weights(b, (32, 16, 3, 3), axis=1), stride=2, padding=((1, 0), (1, 0)))
    return quantized(b, y, STEP)


CASES = {
    "plain": lambda b: layer(b, given(b), (24, 32, 3, 3)),
    "zero points at the border": lambda b: layer(b, given(b, zero=-100), (24, 32, 3, 3), zero=-128, stride=2),
    "unsigned": lambda b: layer(b, given(b, 20, 121, np.uint8), (9, 20, 3, 3), 3, np.uint8, weight_zero=128),
    "weights with a zero point": lambda b: layer(b, given(b, zero=4), (16, 32, 3, 3), 0, np.uint8, weight_zero=160),
    "residual": lambda b: layer(b, x := given(b, zero=-30), (32, 32, 1, 1), residual=x, zero=-128),
    "mish": lambda b: layer(b, given(b), (16, 32, 1, 1), activation="mish", zero=-90),
    "clip": lambda b: layer(b, given(b), (16, 32, 1, 1), activation="clip"),
    "groups": lambda b: layer(b, given(b, zero=11), (32, 8, 3, 3), groups=4),
    "depthwise": lambda b: layer(b, given(b, 24, zero=-50), (24, 1, 3, 3), groups=24),
    "average": lambda b: quantized(b, b.average_pool(given(b, zero=40), 3, stride=2, padding=1) * 1.7, STEP),
    "projection": projection,
    "joined": joined,
    "requantized parts": requantized_parts,
    "dense": lambda b: dense(b, -17),
    "two tensors": of_two_tensors,
    "transposed": transposed,
    "fp8": lambda b: layer(b, x := given(b, 24, dtype=FP8), (24, 24, 3, 3), dtype=FP8, residual=x),
    "fp8 projection": lambda b: projection(b, FP8),
    "fp8 depthwise": lambda b: layer(b, b.max_pool(given(b, dtype=FP8), 2), (32, 1, 3, 3), dtype=FP8, groups=32),
}


def check(case, results, note=""):
    is_fp8 = any(value.dtype == FP8 for node in case.graph.nodes for value in node.outputs)
    assert_within_a_step(results, evaluate(case.graph, case.feeds, np.float64), note, is_fp8)


@pytest.mark.parametrize("name", CASES)
def test_a_quantised_layer_gives_its_definition(kernel_device, name):
    if "fp8" in name:
        skip_without_fp8(kernel_device)
    case = Case(CASES[name])
    check(case, case.run(kernel_device))


@pytest.mark.parametrize("name", CASES)
def test_the_products_read_eight_bits_and_no_floats_are_stored(name):
    graph = for_kernels(Case(CASES[name]).graph, Options("fp16"), takes_epilogue)
    assert any(isinstance(anchor_of(node)[0], Narrow) for node in graph.nodes)
    stored = {value.dtype.name for node in graph.nodes for value in node.outputs if value is not graph.outputs["y0"]}
    assert stored == ({"int8", "float32"} if name == "two tensors" else {FP8.name if "fp8" in name else "int8"})


def test_a_first_layer_multiplies_its_whole_numbers_as_floats(kernel_device):
    case = Case(lambda b: layer(b, given(b, 3, 117, np.uint8, (10, 12)), (16, 3, 3, 3), stride=2))
    check(case, case.run(kernel_device, "fp16"))


CONFIGS = {
    "pointers": ConvConfig(64, 32, 64, 4, 3, early=True),
    "split": ConvConfig(64, 32, 32, 4, 3, split_k=3),
    "swapped": ConvConfig(128, 64, 32, 4, 3, swap_ab=True),
    "box": ConvConfig(64, 64, 32, 4, 3, swap_ab=True, box=(1, 8, 8)),
    "uneven box": ConvConfig(48, 64, 64, 4, 3, swap_ab=True, box=(1, 6, 8)),
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["zero points at the border", "projection", "fp8"])
def test_each_form_of_the_kernel(kernel_device, name, config):
    if (name, config) == ("projection", "split"):
        name = "plain"
    if name == "fp8":
        skip_without_fp8(kernel_device)
    forced = Forced(case := Case(CASES[name]), kernel_device, "fp16")
    if CONFIGS[config].box and forced.target.arch < 90:
        pytest.skip("this GPU is too old")
    with forced.program(forced.choices(forced.task(Convolution), Choice(CONFIGS[config]))) as program:
        check(case, program.run(case.feeds), config)


def test_layers_that_differ_in_their_scales_share_a_kernel():
    def draw(b):
        x = given(b)
        for zero in 3, -5, 9:
            x = layer(b, x, (32, 32, 1, 1), zero=zero)
        return layer(b, x, (32, 32, 3, 3))

    launches = Case(draw).plan("fp16", Target(arch=75)).launches
    assert len(launches) == 5 and launches[1].kernel == launches[2].kernel == launches[3].kernel


def whole(b, x, zero):
    return b.cast(x, np.int32) - zero


def integers(b, shape, dtype):
    return b.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


INTEGERS = {
    "conv": lambda b: b.conv(
        whole(b, b.given(integers(b, (1, 600, 4, 5), np.uint8)), b.given(np.int32([255]))),
        whole(
            b, b.constant(integers(b, (5, 600, 3, 3), np.uint8)), np.int32([0, 255, 128, 7, 200])[:, None, None, None]
        ),
        padding=1,
    ),
    "conv with given weights": lambda b: b.conv(
        whole(b, b.given(integers(b, (2, 3, 4, 5), np.int8)), -3),
        whole(b, b.given(integers(b, (4, 3, 2, 2), np.uint8)), b.given(np.int32([9, 0, 255, 1])[:, None, None, None])),
        padding=1,
    ),
    "depthwise": lambda b: b.conv(
        whole(b, b.given(integers(b, (1, 6, 4, 5), np.uint8)), 100),
        whole(b, b.constant(integers(b, (6, 1, 3, 3), np.uint8)), 3),
        padding=1,
        groups=6,
    ),
    "matmul": lambda b: b.matmul(
        whole(b, b.given(integers(b, (2, 7, 50), np.uint8)), b.given(np.arange(7, dtype=np.int32)[:, None])),
        whole(b, b.given(integers(b, (50, 9), np.int8)), b.given(np.arange(9, dtype=np.int32))),
    ),
    "wide integers": lambda b: b.matmul(
        b.given(b.random.integers(-(2**28), 2**28, (2, 5, 9))), np.arange(27).reshape(9, 3)
    ),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_products_of_integers_are_exact(kernel_device, name):
    Case(INTEGERS[name]).check(kernel_device)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_an_integer_matmul_stores_no_tensor_of_all_its_terms(dtype):
    plan = Case(lambda b: b.matmul(*(b.given(np.ones((256, 256), dtype)) for _ in "ab"))).plan()
    assert plan.block_bytes("arena") == 0


def test_fp8_on_an_older_gpu_is_refused():
    with pytest.raises(ModelError, match=r"fp8 needs compute capability 8\.9 or later, not 8\.6"):
        Case(CASES["fp8"]).lower("fp16", Target(arch=86))
