"""Work past a kernel's limits is rewritten to fit them, or refused by name."""

import numpy as np
import pytest

import weldnn
from tests.harness import Case
from weldnn.compiler import planner
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.passes import decompose


def summed(t, spatial, size):
    x = t.x(1, 8, *spatial)
    return t.conv(x, t.w(8, 8, *size), padding="same") + t.conv(x, t.w(8, 8, *[3] * len(size)), padding="same")


@pytest.mark.parametrize(
    ("spatial", "size"),
    [((70,), (31,)), ((70,), (65,)), ((4, 40), (1, 31)), ((40, 3), (33, 3)), ((3, 3, 30), (3, 3, 27))],
)
def test_a_sum_of_convolutions_with_a_long_window(kernel_device, spatial, size):
    Case(lambda t: summed(t, spatial, size)).check(kernel_device)


@pytest.mark.parametrize(
    ("rule", "draw", "reason"),
    [
        (decompose.long_padded_window, lambda t: t.conv(t.x(1, 8, 70), t.w(8, 8, 33), padding=16), "padded window"),
        (decompose.large_softmax, lambda t: t.softmax(t.x(1, 70_000)), "does not fit in registers"),
    ],
)
def test_a_breach_that_the_passes_leave_is_an_error(monkeypatch, rule, draw, reason):
    monkeypatch.setattr(decompose, "RULES", tuple(other for other in decompose.RULES if other is not rule))
    with pytest.raises(weldnn.ModelError, match=rf"^node .*{reason}"):
        Case(draw).lower()


@pytest.mark.parametrize(
    "layer",
    [
        lambda b, x: b.max_pool(x, 3, padding=1),
        lambda b, x: b.conv(x, np.ones((4, 2, 3)), padding=1),
        lambda b, x: b.conv(x, np.ones((2, 1, 3)), padding=1, groups=2),
    ],
)
def test_an_axis_too_long_for_a_window_is_refused(layer):
    b = weldnn.Builder()
    graph = specialize(b.build(layer(b, b.input("x", (1, 2, "n")))), {"x": (1, 2, 2**32 + 2)})
    with pytest.raises(weldnn.ModelError, match=r"^node .*fewer than 2³¹ positions"):
        planner.lower(graph, Options(), Target())
