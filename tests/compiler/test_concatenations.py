"""Concatenations cost no copies, in the forms that PyTorch exports."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import networks
from tests.harness import Case, Forced, assert_close
from tests.passes.test_random_graphs import latest_first
from weldnn import formats
from weldnn.compiler import planner
from weldnn.devices.interpret import InterpretedProgram
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.passes import concats


def unit(t, x, channels, filters=16):
    return t.activation(t.conv(x, t.w(filters, channels, 1, 1), t.w(filters)), "swish")


def start(t, filters=16, side=4):
    return unit(t, t.x(2, 8, side, side), 8, filters)


def cross_stage(t):
    a, b = t.split(start(t, 32), 2)
    c = b + unit(t, b, 16)
    return t.mix(t.concat([a, b, c, c + unit(t, c, 16)]), 64)


def half_kept(t, kept):
    halves = t.split(start(t, 32), 2)
    other = halves[1 - kept]
    return t.mix(t.concat([halves[kept], other + unit(t, other, 16)]), 32)


def dense_block(t, growth=16, join=lambda parts, new: [*parts, new]):
    parts, channels = [start(t)], 16
    for _ in range(4):
        x = t.activation(t.affine(t.concat(parts), t.w(channels), t.w(channels)), "relu")
        parts, channels = join(parts, t.mix(x, channels, growth)), channels + growth
    return t.mix(t.concat(parts), channels)


def pyramid(t):
    pools = [start(t)]
    for _ in range(3):
        pools.append(t.max_pool(pools[-1], 3, stride=1, padding=1))
    return t.mix(t.concat(pools), 64)


def neck(t):
    """The coarse map is upsampled into one concatenation, and lies as it is in another."""
    fine = start(t)
    coarse = t.max_pool(fine, 2)
    fine = unit(t, t.concat([t.resize(coarse, scales=(2, 2)), fine]), 32)
    return t.mix(t.concat([t.max_pool(fine, 2), coarse]), 32)


def in_several(t):
    a = start(t)
    b = unit(t, t.concat([unit(t, a, 16), a]), 32)
    return t.mix(t.concat([b, a, unit(t, t.concat([a, b, a]), 48)]), 48)


def nested_twice(t):
    a = start(t)
    inner = t.concat([a, unit(t, a, 16)])
    b = unit(t, t.concat([inner, unit(t, inner, 32)]), 48)
    return t.mix(t.concat([inner, b]), 48)


def misaligned(t):
    a = start(t, 10)
    return t.mix(t.concat([unit(t, a, 10, 6), a]), 16)


def odd(t):
    a = start(t)
    return t.conv(t.concat([a, unit(t, a, 16, 3)]), t.w(8, 19, 3, 3), padding=1)


def pixel_attention(t):
    q, k, v = t.split(t.reshape(t.conv(start(t), t.w(64, 16, 1, 1), t.w(64)), (2, 2, 32, 16)), (8, 8, 16), 2)
    weights = t.softmax(t.matmul(t.transpose(q, (0, 1, 3, 2)), k) * 0.35)
    mixed, values = (t.reshape(x, (2, 32, 4, 4)) for x in (t.matmul(v, t.transpose(weights, (0, 1, 3, 2))), v))
    return t.mix(mixed + t.conv(values, t.w(32, 1, 3, 3), padding=1, groups=32), 32)


def head(t):
    fine = start(t)
    maps = fine, t.max_pool(fine, 2)
    levels = [t.flatten(t.concat([t.mix(x, 16, 32), t.mix(x, 16, 5)]), 2) for x in maps]
    sides, scores = t.split(t.concat(levels, 2), (32, 5))
    reach = t.conv(t.softmax(t.transpose(t.reshape(sides, (2, 4, 8, 20)), (0, 2, 1, 3)), 1), t.w(1, 8, 1, 1))
    before, after = t.split(t.reshape(reach, (2, 4, 20)), 2)
    return t.concat([t.concat([after - before, after + before]) * t.w(20), t.map("sigmoid", scores)])


def class_token(t):
    patches = t.transpose(t.flatten(start(t), 2), (0, 2, 1))
    return t.linear(t.concat([t.w(2, 1, 16), patches]) + t.w(1, 17, 16), t.w(8, 16))


def focus(t):
    x = t.x(2, 3, 8, 8)
    parts = [t.slice(t.slice(x, 2, down, None, 2), 3, across, None, 2) for across in (0, 1) for down in (0, 1)]
    return t.conv(t.concat(parts), t.w(8, 12, 3, 3), padding=1)


def integers(t):
    a = t.max_pool(t.given(t.random.integers(-128, 128, (2, 32, 4, 4), np.int8)), 3, stride=1, padding=1)
    left, right = t.split(a, 2)
    b = t.max_pool(right, 3, stride=1, padding=1)
    return [t.max_pool(t.concat(parts), 2) for parts in ([left, right, b], [b, left])]


CASES = {
    "both halves of a split": (cross_stage, 5),
    "the first half of a split": (lambda t: half_kept(t, 0), 4),
    "the second half of a split": (lambda t: half_kept(t, 1), 4),
    "a dense block": (dense_block, 10),
    "a dense block that grows by 12": (lambda t: dense_block(t, 12), 10),
    "a dense block that grows at the front": (lambda t: dense_block(t, join=lambda parts, new: [new, *parts]), 10),
    "a pyramid of pools": (pyramid, 6),
    "a neck": (neck, 6),
    "a tensor in several": (in_several, 6),
    "a concatenation in two": (nested_twice, 6),
    "a misaligned part with another reader": (misaligned, 4),
    "an odd number of channels": (odd, 4),
    "attention among pixels": (pixel_attention, 6),
    "a detector's head": (head, 10),
    "a class token": (class_token, 4),
    "space to depth, in slices of the input": (focus, 2),
    "integers": (integers, 5),
}
"""With the number of launches. The first converts the input, and a constant such as a class token is copied too."""


@pytest.mark.parametrize("name", CASES)
def test_no_part_is_copied(name):
    draw, launches = CASES[name]
    labels = [work.label for work in Case(draw).lower("fp16").apart]
    assert (labels.count("copy"), len(labels)) == (2 if name == "a class token" else 1, launches), labels


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_results_are_right_in_the_latest_order_that_the_waits_allow(name, precision):
    case, target = Case(CASES[name][0]), Target(interpreted=True)
    lowered = case.lower(precision, target)
    planned = planner.assemble(lowered, planner.untuned(lowered, target))
    plan = replace(planned.plan, launches=latest_first(planned.plan.launches))
    assert_close(InterpretedProgram(replace(planned, plan=plan)).run(case.feeds), case.graph, case.feeds, precision)


@pytest.mark.parametrize("name", ["the second half of a split", "a neck", "a detector's head"])
def test_with_the_tiles_and_fused_layers_of_a_gpu(kernel_device, name):
    Forced(Case(CASES[name][0]), kernel_device, "fp16").check()


@pytest.mark.parametrize("starts", [(0, 1, 3), (3, 2, 1, 0), (0, 2, 1, 3), (1, 1, 1), (0, 1, 2, 2, 3), (0, 1, 3, 2)])
def test_slices_of_one_tensor_in_any_order(starts):
    def draw(t):
        x = t.x(2, 3, 9)
        return [t.concat([t.slice(x, 2, start, start + 6, 2) for start in starts], axis) for axis in (1, 2)]

    Case(draw).check("interpret")


@pytest.mark.parametrize("upsampled_first", [True, False])
def test_a_large_upsampled_part_is_multiplied_while_it_is_small(monkeypatch, upsampled_first):
    def draw(t):
        fine = start(t)
        parts = [t.resize(unit(t, t.max_pool(fine, 2), 16, 32), scales=(2, 2)), fine]
        return unit(t, t.concat(parts[:: 1 if upsampled_first else -1]), 48, 8)

    case = Case(draw)
    plain = sum(launch.flops for launch in case.plan("fp16").launches)
    monkeypatch.setattr(concats, "_WORTH_A_LAUNCH", 0)
    assert plain - sum(launch.flops for launch in case.plan("fp16").launches) == 2 * (32 - 8) * 32 * 8
    case.check("interpret", "fp16")


def test_a_small_part_keeps_its_digits_in_a_concatenation_that_extends_a_narrow_one():
    def draw(t):
        large, small = start(t), t.map("tanh", start(t) * 1e-7)
        narrow = t.mix(t.concat([large, small]), 32)
        return t.slice(t.max_pool(t.concat([large, small, small]), 2), 1, 16, 32), narrow

    case = Case(draw)
    expected = case.run("cpu")["y0"]
    np.testing.assert_allclose(case.run("interpret", "fp16")["y0"], expected, atol=4e-3 * expected.max())


@pytest.mark.parametrize(("name", "launches"), [("yolo11n", 94), ("densenet121", 182), ("yolov4_tiny", 25)])
def test_an_exported_network_copies_only_its_input(name, launches, tmp_path, monkeypatch):
    torch_network = pytest.importorskip("benchmarks.torch_network", reason="PyTorch is missing")
    monkeypatch.setitem(networks.NETWORKS, name, (networks.NETWORKS[name][0], (3, 64, 64)))
    torch_network.export(networks.recipe_of(name, 1), path := tmp_path / "model.onnx")
    lowered = planner.lower(specialize(formats.read(path), {"x0": (2, 3, 64, 64)}), Options("fp16"), Target())
    labels = [work.label for work in lowered.apart]
    assert "copy" not in labels[1:] and len(labels) <= launches
