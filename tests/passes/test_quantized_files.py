"""What onnxruntime's quantiser writes takes no needless launches."""

import numpy as np
import pytest

from tests.formats.onnx.models import assert_close, normal, parse, run, run_onnxruntime
from tests.harness import Case
from tests.kernels.eight_bits import STEP, assert_within_a_step, layer, quantized
from weldnn.compiler import planner
from weldnn.formats.onnx import read
from weldnn.graph.evaluate import evaluate
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target


def features(b, channels=16):
    return layer(b, quantized(b, b.x(1, 16, 4, 4), STEP), (channels, 16, 1, 1), 3, np.uint8)


def upsampled(b):
    """Each step has a scale of its own."""
    large = quantized(b, b.resize(features(b), scales=(2, 2)), STEP / 1.2713, 9, np.uint8)
    return layer(
        b, quantized(b, b.concat([large, quantized(b, b.x(1, 16, 8, 8), STEP)]), STEP / 1.0937), (16, 32, 1, 1)
    )


def head(b):
    joined = quantized(b, b.concat([features(b), features(b, 32)]), STEP / 1.2713, 9, np.uint8)
    return quantized(b, b.flatten(joined, 2), STEP, 20, np.uint8)


def focus(b):
    x = b.x(1, 8, 8, 8)
    parts = [quantized(b, b.slice(b.slice(x, 2, i, None, 2), 3, j, None, 2), STEP) for i in (0, 1) for j in (0, 1)]
    return layer(b, b.concat(parts), (16, 32, 1, 1))


@pytest.mark.parametrize(("draw", "pointwise"), [(upsampled, 2), (head, 3), (focus, 5)])
def test_a_change_of_scale_joins_the_producers(kernel_device, draw, pointwise):
    """Only the inputs, and what is gathered from those or for the caller, have launches of their own."""
    case = Case(draw)
    assert case.kernels("fp16").count("pointwise") == pointwise
    assert_within_a_step(case.run(kernel_device), evaluate(case.graph, case.feeds, np.float64))


def dynamic(groups, zero):
    weights = ",".join(map(str, np.random.default_rng(0).integers(0, 256, 16 * 16 // groups * 9)))
    return parse(f"""g (float[2,16,5,5] x) => (float[2,16,5,5] y)
        <uint8[16,{16 // groups},3,3] w = {{{weights}}}, uint8 w_zero = {{{zero}}}, float w_scale = {{0.01}}> {{
        q, scale, zero = DynamicQuantizeLinear(x)  both = Mul(scale, w_scale)
        sums = ConvInteger<group={groups}, pads=[1,1,1,1]>(q, w, zero, w_zero)
        f = Cast<to=1>(sums)  scaled = Mul(f, both)  y = Relu(scaled) }}""")


@pytest.mark.parametrize(("groups", "zero"), [(1, 128), (1, 101), (16, 3)])
def test_a_dynamic_layer_is_its_range_its_rounding_and_one_product(kernel_device, groups, zero):
    model, feeds = dynamic(groups, zero), {"x": normal(2, 16, 5, 5)}
    lowered = planner.lower(specialize(read(model), {"x": (2, 16, 5, 5)}), Options("fp16"), Target())
    assert len(planner.assemble(lowered, planner.untuned(lowered, Target())).plan.launches) == 4
    assert_close(run(model, feeds, kernel_device), run_onnxruntime(model, feeds), 1e-6)
