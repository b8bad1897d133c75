"""Plans as data: their launches, their memory and their checks. Layouts, against NumPy's."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests import networks
from tests.harness import Case
from weldnn.compiler import planner
from weldnn.kernels.common.call import Target
from weldnn.kernels.common.layout import Layout
from weldnn.plan.arena import ancestors, arena_users, successions
from weldnn.plan.checks import BrokenPlan, check
from weldnn.plan.plan import Schedule


def chain(t, layers=8):
    x = t.x(1, 16, 8, 8)
    for _ in range(layers):
        x = t.activation(t.mix(x, 16, 16), "relu")
    return x


def test_a_chain_takes_the_memory_of_two_tensors():
    assert Case(chain).plan("fp16").block_bytes("arena") == 2 * 16 * 8 * 8 * 2


def test_resnet_50_at_batch_64():
    plan = Case(lambda t: networks.resnet50(t, 64)).plan("fp16")
    assert plan.block_bytes("arena") < 350e6
    assert len(plan.launches) <= 53, "49 convolutions, a dense layer, two pools and the input's copy"


def test_the_kernels_of_other_sizes_are_foreseen():
    def layers(side):
        return Case(lambda t: t.mix(t.conv(t.x(1, 256, side, side), t.w(128, 256, 3, 3), padding=1), 128, 256))

    foreseen = set(planner.at_other_sizes(layers(40).lower("fp16"), Target()))
    needed = {kernel for side in (8, 16, 32, 64, 128) for kernel in layers(side).plan("fp16").kernels[1:]}
    assert len(needed) >= 5 and needed <= foreseen


@pytest.mark.parametrize(
    "draw", [chain, networks.branches, lambda t: networks.resnet50(t, 1)], ids=["chain", "branches", "resnet"]
)
def test_buffers_that_share_bytes_are_never_in_use_together(draw):
    plan = Case(draw).plan("fp16")
    before, users, shared = ancestors(plan.launches), arena_users(plan), 0
    for first, second in itertools.combinations(users, 2):
        a, b = plan.buffers[first], plan.buffers[second]
        if a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes:
            shared += 1
            assert all(before[later] >> earlier & 1 for earlier in users[first] for later in users[second])
    assert shared


def without_wait(plan, index, dropped):
    launches = list(plan.launches)
    launches[index] = replace(launches[index], after=tuple(i for i in launches[index].after if i != dropped))
    return replace(plan, launches=tuple(launches))


def test_the_checks_catch_a_dropped_wait_for_data():
    plan = Case(chain).plan()
    check(plan)
    for index in range(1, len(plan.launches)):
        with pytest.raises(BrokenPlan, match="without waiting"):
            check(without_wait(plan, index, index - 1))


def test_the_checks_catch_a_dropped_wait_for_memory():
    """Two unrelated branches, each too large for a part of the arena of its own."""
    big = np.broadcast_to(np.float32(0), (64, 16, 128, 128))
    plan = Case(lambda t: [t.mix(t.given(big), 16), t.mix(t.given(big), 16)]).plan()
    assert list(successions(plan)) and plan.launches[2].after == (1,)
    with pytest.raises(BrokenPlan, match="may still hold"):
        check(without_wait(plan, 2, 1))


def test_a_concatenations_reader_waits_for_all_its_parts_and_they_for_none_of_each_other():
    def draw(t):
        x = t.x(2, 16, 5, 5)
        return t.mix(t.concat([t.mix(x, 16), t.mix(x, 16), t.mix(x, 16)]), 24)

    assert [launch.after for launch in Case(draw).plan().launches] == [(), (0,), (0,), (0,), (1, 2, 3)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_aligned_concat_and_slice_cost_no_launch(precision):
    def draw(t):
        left, right = t.split(t.activation(t.mix(t.x(3, 16, 5, 7), 16, 32), "swish"), 2)
        a = t.mix(right, 16, 16)
        inner = t.concat([a, t.max_pool(a, 3, stride=1, padding=1)])
        return t.mix(t.concat([t.mix(left, 16, 8), inner]), 40)

    case = Case(draw)
    assert sorted(name.removesuffix("_wgmma") for name in case.kernels(precision)) == ["conv"] * 4 + [
        "pointwise",
        "pool",
    ]
    case.check("interpret", precision)


def test_eltwise_over_many_inputs_is_one_launch():
    case = Case(lambda t: t.eltwise([t.x(2, 3, 5) for _ in range(9)], "sum", range(2, 11)))
    assert case.kernels() == ["pointwise"]


def test_what_follows_the_last_convolution_stays_in_float32():
    def draw(t):
        x = t.conv(t.given(np.ones((1, 8, 4, 4), np.float32)), np.full((8, 8, 1, 1), 1 / 8)) * 1e6 + 1
        return t.max_pool(x, 2)

    np.testing.assert_array_equal(Case(draw).run("interpret", "fp16")["y0"], 1_000_001)


def addresses(layout):
    modes = [mode for modes in layout.axes for mode in modes]
    grid = np.indices([mode.size for mode in modes])
    return np.reshape(layout.offset + sum(at * mode.stride for at, mode in zip(grid, modes, strict=True)), layout.shape)


def random_view(pick, layout, array):
    axis = pick.randrange(array.ndim)
    match pick.choice(["transpose", "slice", "reshape", "reshape", "repeat", "broadcast"]):
        case "transpose":
            order = pick.sample(range(array.ndim), array.ndim)
            return layout.transpose(order), array.transpose(order)
        case "slice":
            picks = range(array.shape[axis])[pick.randrange(array.shape[axis]) :: pick.choice([1, 1, 2, -1])]
            picks = picks[: pick.randint(1, len(picks))]
            return layout.slice(axis, picks), array.take(picks, axis)
        case "repeat":
            return layout.repeat([2 if a == axis else 1 for a in range(array.ndim)]), array.repeat(2, axis)
        case "broadcast":
            shape = (2, *(3 if n == 1 else n for n in array.shape))
            return layout.broadcast(shape), np.broadcast_to(array, shape)
    shape = []
    for _ in range(pick.randrange(4)):
        left = array.size // math.prod(shape)
        shape.append(pick.choice([n for n in range(1, 13) if left % n == 0]))
    array = array.reshape(*shape, -1)
    return layout.reshape(array.shape), array


def test_views_address_what_numpy_does():
    views = 0
    for seed in range(400):
        pick = random.Random(seed)
        shape, order = [pick.choice([1, 2, 3, 4, 6]) for _ in range(3)], pick.sample(range(3), 3)
        layout = Layout.dense(tuple(shape), tuple(order))
        array = np.arange(math.prod(shape)).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        for _ in range(5):
            view, viewed = random_view(pick, layout, array)
            if view:
                layout, array, views = view, viewed, views + 1
                np.testing.assert_array_equal(addresses(layout), array, err_msg=f"seed {seed}")
                for axis in range(array.ndim):
                    assert not (array.take(0, axis) % layout.alignment(axis)).any()
    assert views > 1600


@pytest.mark.parametrize(("side", "is_tiny"), [(9, True), (160, False)])
def test_only_launches_that_are_tiny_or_load_their_weights_ahead_are_released_early(side, is_tiny):
    def draw(t):
        x = t.conv(t.conv(t.x(1, 32, side, side), t.w(32, 32, 3, 3)), t.w(32, 1, 3, 3), groups=32)
        return t.conv(x, t.w(32, 32, 3, 3))

    def flags(precision, flag):
        return [bool(launch.schedule & flag) for launch in Case(draw).plan(precision).launches[:3]]

    assert Case(draw).kernels("fp16") == ["pointwise", "conv_wgmma", "depthwise", "conv_wgmma"]
    assert flags("fp16", Schedule.RELEASE_EARLY) == [True, is_tiny, True]
    assert flags("fp16", Schedule.RELEASE_LATE) == [False, not is_tiny, False]
    assert all(flags("fp16", Schedule.KEEP_SHARED))
    assert not any(flags("fp32", Schedule.RELEASE_EARLY | Schedule.KEEP_SHARED))
