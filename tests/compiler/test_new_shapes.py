"""What planning keeps from one input shape to the next saves work, and changes no plan."""

import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest

from tests.compiler.test_growth import forget
from tests.formats.onnx.models import agrees, normal, parse
from tests.formats.onnx.samples import SAMPLES, written
from tests.harness import Case, Sketch
from weldnn import ModelError, formats
from weldnn.compiler import planner
from weldnn.formats.onnx.table import NEWEST_OPSET
from weldnn.graph.evaluate import evaluate
from weldnn.graph.ops.pointwise import BatchNorm
from weldnn.graph.options import Options
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.kernels.common.call import Target


def mobile(window=5):
    """Batch norms, a depthwise convolution, a shortcut and a gate, on pictures of any size."""
    t = Sketch()

    def unit(x, channels, filters, size, **options):
        y = t.conv(x, t.w(filters, channels, size, size), padding="same", **options)
        return t.activation(t.batch_norm(y, t.w(filters), np.abs(t.w(filters)) + 1, t.w(filters)), "hard_swish")

    x = unit(t.input("x", (None, 3, None, None)), 3, 32, 3, stride=2)
    y = unit(unit(x, 1, 32, window, groups=32), 32, 32, 3) + x
    y = t.max_pool(y * t.activation(t.mix(t.global_pool(y), 32, 32), "sigmoid"), 3, stride=2, ceil_mode=True)
    return t.build(t.mix(y, 32, 256))


def planned(graph, shape):
    lowered = planner.lower(specialize(graph, {"x": shape}), Options("fp16"), Target())
    return planner.assemble(lowered, planner.untuned(lowered, Target()))


def summary(made):
    weights = [made.packings[buffer.key].array().tobytes() for buffer in made.plan.buffers if buffer.key]
    return repr(made.plan.launches), [replace(buffer, key="") for buffer in made.plan.buffers], weights


def test_a_plan_does_not_depend_on_those_before_it():
    shapes = [(1, 3, 32, 64), (1, 3, 33, 47), (4, 3, 300, 500), (1, 3, 6, 6), (1, 3, 32, 64)]
    graph = mobile()
    for shape, made in [(shape, summary(planned(graph, shape))) for shape in shapes]:
        forget()
        assert made == summary(planned(mobile(), shape))


@pytest.mark.parametrize("op_type", SAMPLES)
def test_an_operator_expands_alike_each_time(op_type):
    model, feeds = written(op_type, NEWEST_OPSET)
    graph, outcomes = formats.read(model), []
    for _ in range(3):
        try:
            concrete = specialize(graph, {name: x.shape for name, x in feeds.items()})
        except DataDependentShape as dependence:
            concrete = dependence.graph
        outcomes.append((str(concrete), evaluate(concrete, feeds)))
    np.testing.assert_equal(outcomes[1:], outcomes[:1] * 2)


def test_a_composite_that_reads_no_free_size_is_not_expanded_again(monkeypatch):
    graph = mobile()
    for width in 40, 50:
        specialize(graph, {"x": (1, 3, 32, width)})
    expected = str(specialize(mobile(), {"x": (2, 3, 20, 60)}))
    monkeypatch.setattr(BatchNorm, "expand", lambda *given: pytest.fail("it was expanded"))
    assert str(specialize(graph, {"x": (2, 3, 20, 60)})) == expected
    assert str(specialize(pickle.loads(pickle.dumps(graph)), {"x": (2, 3, 20, 60)})) == expected


@pytest.mark.parametrize("channels", [1, 5])
def test_a_size_that_a_composite_checks_is_still_checked(channels):
    t = Sketch()
    graph = t.build(t.affine(t.input("x", (1, None, None)), t.w(4), None))
    for width in 2, 3, 4:
        specialize(graph, {"x": (1, 4, width)})
    with pytest.raises(ModelError, match=rf"shape \(4,\) does not match \(1, {channels}, 4\)"):
        specialize(graph, {"x": (1, channels, 4)})


def test_shape_arithmetic_follows_the_input(device):
    model = parse(
        """g (float[n,m] x) => (float[a,b] y) <int64[2] swap = {1, 0}> {
            s = Shape(x)  t = Gather(s, swap)  r = Reshape(x, t)  k = Size(x)  f = Cast<to = 1>(k)  y = Div(r, f) }"""
    )
    graph = formats.read(model)
    for shape in (2, 3), (2, 3), (2, 3), (4, 5), (1, 7):
        x = normal(*shape)
        (y,) = evaluate(specialize(graph, {"x": shape}), {"x": x}).values()
        np.testing.assert_array_equal(y, x.reshape(shape[::-1]) / np.float32(x.size))
    agrees(model, {"x": normal(4, 5)}, device)


def test_planning_leaves_the_concrete_graph_as_it_was():
    graph = specialize(mobile(), {"x": (1, 3, 32, 64)})
    before = str(graph)
    planner.lower(graph, Options("fp16"), Target())
    assert str(graph) == before
    assert all(value.node is node for node in graph.nodes for value in node.outputs)


def test_no_cache_holds_weights():
    graph = mobile()
    for width in 40, 50, 60:
        summary(planned(graph, (1, 3, 32, width)))
    constants = [x.constant for node in graph.nodes for x in node.inputs if x and x.constant]
    arrays = [weakref.ref(one.array if one.array.base is None else one.array.base) for one in constants]
    del graph, constants
    gc.collect()
    assert len(arrays) > 10 and not any(array() is not None for array in arrays)


@pytest.mark.parametrize(("window", "least"), [(3, 3), (5, 2)])
def test_the_kernels_for_other_widths_are_foreseen(window, least):
    shapes = [(1, 3, 32, width) for width in range(40, 4000, 120)]
    likely, needed = kernels_foreseen_and_needed(mobile(window), (1, 3, 32, 400), shapes, "depthwise")
    assert len(needed) >= least and needed <= likely


def kernels_foreseen_and_needed(graph, shape, others, name):
    lowered = planner.lower(specialize(graph, {"x": shape}), Options("fp16"), Target())
    needed = {kernel for other in others for kernel in planned(graph, other).plan.kernels if kernel.name == name}
    return set(planner.at_other_sizes(lowered, Target())), needed


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("name", "width", "filters", "least"),
    [("pointwise", 65, 32, 3), ("conv_stem", 66, 32, 3), ("conv_wgmma", 65, 8, 3)],
)
def test_the_kernels_for_other_alignments_of_inputs_and_outputs_are_foreseen(name, width, filters, least, batch):
    t = Sketch()
    x = t.conv(t.input("x", (None, 3, None, None)), t.w(32, 3, 3, 3), stride=2, padding=1)
    graph = t.build(t.global_pool(x) if filters == 32 else t.conv(x, t.w(filters, 32, 3, 3), padding=1))
    shapes = [(batch, 3, height, width) for height in range(49, 65)]
    likely, needed = kernels_foreseen_and_needed(graph, shapes[0], shapes, name)
    assert len(needed) >= least and needed <= likely


def test_the_kernels_that_pool_other_sizes_are_foreseen():
    t = Sketch()
    graph = t.build(t.global_pool(t.mix(t.input("x", (1, 64, None, None)), 64, 512)))
    shapes = [(1, 64, side, side) for side in range(4, 21)]
    likely, needed = kernels_foreseen_and_needed(graph, (1, 64, 10, 10), shapes, "reduce")
    assert len(needed) >= 3 and needed <= likely


def test_a_kernel_sent_to_another_process_takes_no_hash_along():
    (kernel,) = Case(lambda t: t.x(8) + 1).plan().kernels
    assert hash(kernel) == hash(copy := pickle.loads(pickle.dumps(kernel))) and copy == kernel
    assert b"_hash" not in pickle.dumps(kernel)
