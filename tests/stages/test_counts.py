"""Operators on tensors whose sizes come from the data agree with onnxruntime, and share one plan."""

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, normal, one_node, run_onnxruntime
from tests.net.libraries import Torch, each_of
from tests.stages.models import ROWS, keeping, on_kept
from weldnn import InputError
from weldnn.net.measuring import programs_run

OTHER = "m = Less(first, [0.5]s)  other = Compress<axis=0>(x, m) "
ONE_PLAN = {
    "itself": "y = Identity(kept)",
    "pointwise": "e = Exp(kept)  y = Mul(e, kept)",
    "positions": "g = Greater(kept, [0.0]s)  i = NonZero(g)  y = Cast<to=1>(i)",
    "gather by positions": "i = NonZero(mask)  t = Transpose(i)  y = GatherND(x, t)",
    "scatter by positions": "i = NonZero(mask)  t = Transpose(i)  e = Exp(kept)  y = ScatterND(x, t, e)",
    "transposed": "y = Transpose(kept)",
    "flat": "t = Transpose(kept)  y = Reshape(t, [-1])",
    "pairs": "y = Reshape(kept, [-1, 2])",
    "sum": "y = ReduceSum(kept, [0])",
    "mean": "y = ReduceMean(kept)",
    "largest": "y = ReduceMax(kept, [0])",
    "best": "i = ArgMin(kept)  y = Cast<to=1>(i)",
    "softmax": "y = Softmax<axis=0>(kept)",
    "running sum": "y = CumSum<reverse=1>(kept, [0]s)",
    "sorted": "y, i = TopK<axis=0>(kept, n)",
    "best few": "k = Min(n, [3])  y, i = TopK<axis=0, largest=0>(kept, k)",
    "first few": "y = Slice(kept, [0], [3], [0])",
    "last few": "y = Slice(kept, [-3], [100], [0])",
    "every other": "y = Slice(kept, [1], [-1], [0], [2])",
    "last": "y = Gather(kept, [-1])",
    "as many rows": "y = Slice(x, [0], n, [0])",
    "joined": OTHER + "y = Concat<axis=0>(kept, x, other)",
    "outer product": OTHER + "t = Transpose(other)  y = MatMul(kept, t)",
    "inner product": "t = Transpose(kept)  y = MatMul(t, kept)",
    "dense": "y = Gemm<transB=1>(kept, x)",
    "kept again": "g = Greater(column, [0.0]s)  y = Compress<axis=0>(kept, g)",
    "padded to a size": "d = Sub([12], n)  p = Concat<axis=0>([0, 0], d, [0])  y = Pad(kept, p)",
    "padded": "y = Pad(kept, [2, 1, 3, 0], [7.0]s)",
    "range": "r = Range([0]s, count, [1]s)  f = Cast<to=1>(r)  y = Add(f, column)",
    "filled": "s = Concat<axis=0>(n, [3])  y = ConstantOfShape<value = float[1] {2}>(s)",
    "expanded": "s = Concat<axis=0>(n, [1, 1])  y = Expand(x, s)",
    "convolved": "i = Reshape(kept, [-1, 1, 2, 2])  w = Reshape(x, [12, 1, 2, 2])  y = Conv(i, w)",
}
NEED_ONE = {"mean", "largest", "best", "last"}
EXACT = {
    "tiled": "y = Tile(kept, [2, 1])",
    "mirrored": 'y = Pad<mode="edge">(kept, [1, 0, 1, 0])',
    "pooled along it": "i = Reshape(kept, [1, 1, -1, 4])  y = MaxPool<kernel_shape=[1,2], strides=[2,1]>(i)",
    "lower triangle": "y = Trilu<upper=0>(kept)",
}


@pytest.mark.parametrize("name", ONE_PLAN)
def test_one_plan_serves_every_count(name, device, planned):
    model = on_kept(ONE_PLAN[name])
    with weldnn.load(model, device=device) as net:
        before = len(planned)
        for count in 5, 1, ROWS, *([] if name in NEED_ONE else [0]):
            assert_close(list(net.run(keeping(count)).values()), run_onnxruntime(model, keeping(count)))
        assert len(planned) == before == 1


@pytest.mark.parametrize("name", EXACT)
def test_other_operators_plan_each_count_once(name, fast_device, planned):
    model = on_kept(EXACT[name])
    with weldnn.load(model, device=fast_device) as net:
        for seed in 0, 1:
            before = len(planned)
            for count in 5, 1, ROWS:
                feeds = keeping(count, seed)
                assert_close(list(net.run(feeds).values()), run_onnxruntime(model, feeds))
        assert len(planned) == before


def test_no_layer_runs_twice():
    with weldnn.load(on_kept("e = Erf(kept)  y = Tile(e, [2, 1])"), device="cpu") as net:
        nodes = [node for program, _ in programs_run(net, keeping(5)) for node in program.graph.nodes]
    assert [node.name for node in nodes].count("e") == 1


@pytest.mark.parametrize(
    "nodes", [OTHER + "y = Add(kept, other)", "y = Gather(kept, [5])", "y = Reshape(kept, [6, 4])"]
)
def test_sizes_that_do_not_suit_are_an_error_that_names_the_node(nodes, device):
    with weldnn.load(on_kept(nodes), device=device) as net, pytest.raises(InputError, match="'y'"):
        net.run(keeping(4))


def suppression(n=40):
    def feeds(seed):
        corners = normal(2, n, 2, seed=seed)
        return {"x0": np.concatenate([corners, corners + 1.5], 2), "x1": normal(2, 3, n, seed=seed) - seed / 2}

    return one_node("NonMaxSuppression", *feeds(0).values(), [9], np.float32([0.3]), np.float32([0]), fed=2)[0], feeds


def test_suppression_plans_nothing_for_a_new_frame(device, planned):
    model, feeds = suppression()
    with weldnn.load(model, device=device) as net:
        for seed in 0, 2, 20:
            assert_close(list(net.run(feeds(seed)).values()), run_onnxruntime(model, feeds(seed)))
    assert len(planned) == 1


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_adaptive_sampling_needs_no_stage(mode, device, planned):
    def feeds(seed):
        corners = np.abs(normal(3, 2, 2, seed=seed)).cumsum(1).reshape(3, 4) * (2 + 3 * seed)
        return {"x0": normal(2, 4, 9, 11), "x1": corners, "x2": np.array([1, 0, 1])}

    model, _ = one_node("RoiAlign", *feeds(0).values(), fed=3, output_height=2, output_width=3, mode=mode)
    with weldnn.load(model, device=device) as net:
        for seed in 0, 1:
            assert_close(list(net.run(feeds(seed)).values()), run_onnxruntime(model, feeds(seed)))
    assert not planned


@each_of(Torch)
def test_results_stay_on_the_gpu(lib, gpu):
    with weldnn.load(on_kept("y = Transpose(kept)"), device=gpu) as net:
        found = [(x, net.run(lib.put(x))["y"]) for x in (keeping(count)["x"] for count in (5, 0, 9))]
    for x, y in found:
        np.testing.assert_array_equal(lib.get(lib.take(y)), x[x[:, 0] > 0].T)


@pytest.mark.parametrize("nodes", [ONE_PLAN["joined"], EXACT["tiled"]])
def test_an_engine_brings_its_stages(nodes, gpu, tmp_path, monkeypatch):
    with weldnn.load(on_kept(nodes), device=gpu, tune=True) as net:
        expected = net.run(keeping(5))["y"]
        net.save(tmp_path / "m.weldnn")
    monkeypatch.setattr("weldnn.compiler.planner.lower", None)
    with weldnn.load(tmp_path / "m.weldnn", device=gpu) as net:
        np.testing.assert_array_equal(net.run(keeping(5))["y"], expected)
