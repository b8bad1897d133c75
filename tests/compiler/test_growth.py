"""Loading and planning grow in step with the graph."""

import sys

import numpy as np
import pytest

from tests.formats.onnx.large import FORMS
from tests.formats.onnx.models import agrees, normal
from weldnn import formats
from weldnn.compiler import placement, planner
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.passes import fold, simplify
from weldnn.plan import arena


@pytest.fixture
def low_limits(monkeypatch):
    """What bounds the work sets in at small sizes."""
    monkeypatch.setattr(arena, "_MOST_RIVALS", 4)
    monkeypatch.setattr(arena, "_REACH", 2)
    monkeypatch.setattr(placement, "_DEEPEST", 4)
    monkeypatch.setattr(fold, "_MOST_FOLDED", 4)


def forget():
    """What earlier plans left in the caches would make a later one look cheaper."""
    for name, module in list(sys.modules.items()):
        for owner in (module, *vars(module).values()) if name.startswith("weldnn") else ():
            for member in vars(owner).values() if owner is module or isinstance(owner, type) else ():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if hasattr(type(function), "cache_clear") and function.cache_info().maxsize:
                    function.cache_clear()


def effort(model):
    """The lines of weldnn that loading and planning run, and their deepest stack."""
    lines = depth = deepest = 0

    def trace(frame, event, argument):
        nonlocal lines, depth, deepest
        if "weldnn" not in frame.f_code.co_filename:
            return None
        lines += 1
        if event != "line":
            depth += (event == "call") - (event == "return")
            deepest = max(deepest, depth)
        return trace

    forget()
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        lowered = planner.lower(specialize(formats.read(model), {"x": (1, 8, 4, 4)}), Options("fp16"), Target())
        planner.assemble(lowered, planner.untuned(lowered, Target()))
    finally:
        sys.settrace(before)
    return np.array([lines, deepest])


@pytest.mark.parametrize("name", FORMS)
def test_each_further_node_costs_the_same(name, low_limits):
    effort(FORMS[name](12))  # Imports.
    small, medium, large = (effort(FORMS[name](nodes)) for nodes in (24, 48, 72))
    first, second = medium - small, large - medium
    assert second[0] <= 1.001 * first[0]
    assert second[1] <= 0


def test_a_node_takes_in_a_bounded_number_of_layers():
    graph = simplify(specialize(formats.read(FORMS["scales_after_a_convolution"](400)), {"x": (1, 8, 4, 4)}))
    assert 10 < max(len(node.names) for node in graph.nodes) < 40


@pytest.mark.parametrize("name", ["nested_concats", "long_skips", "views", "scales_after_a_convolution"])
def test_results_are_right_beyond_the_limits(name, low_limits):
    agrees(FORMS[name](21), {"x": normal(1, 8, 4, 4)}, "interpret")
