"""If, Loop, Scan and sequences agree with onnxruntime, and a turn that was planned serves all others."""

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import assert_close, run_onnxruntime
from tests.stages.models import ROWS, keeping, on_kept


def loop(results, initial, carried, given, body, head="count, yes"):
    return f"""yes = Cast<to=9>([1]s)  {results} = Loop({head}{initial}) <body = b (int64 i, bool go{carried})
        => (bool on, {given}) {{ {body} {"" if "on =" in body else "on = Identity(go)"} }}>"""


def scan(attributes):
    return f"""zeros = ConstantOfShape([4])  last, each = Scan(zeros, kept) <num_scan_inputs=1, {attributes}
        body = b (float[4] s, float[4] row) => (float[4] t, float[4] u) {{ t = Add(s, row)  u = Mul(t, row) }}>
        total = ReduceSum(last)  y = Add(each, total)"""


ROW = "row = Gather(kept, i) "
COLLECT = "empty = SequenceEmpty() " + loop(
    "rows", ", empty", ", seq(float) s", "seq(float) t", ROW + "e = Exp(row)  t = SequenceInsert(s, e)"
)
LOOPS = {
    "stacked": loop("y", "", "", "float[4] out", ROW + "out = Mul(row, row)"),
    "carried": loop("y", ", x", ", float[R,4] s", "float[R,4] t", ROW + "t = Add(s, row)"),
    "swapped": "z = Neg(x) "
    + loop(
        "y, w",
        ", x, z",
        ", float[R,4] p, float[R,4] q",
        "float[R,4] r, float[R,4] s",
        ROW + "r = Add(q, row)  s = Identity(p)",
    ),
    "lengthened": loop(
        "y", ", x", ", float[A,4] s", "float[B,4] t", ROW + "u = Unsqueeze(row, [0])  t = Concat<axis=0>(s, u)"
    ),
    "while": "f = Cast<to=1>(count)  from = Add(f, [0.5]s) "
    + loop("y", ", from", ", float s", "float t", "t = Mul(s, [1.7]s)  on = Less(t, [40.0]s)", '"", yes'),
    "nested": loop(
        "y",
        "",
        "",
        "float out",
        """out = Loop(i, go, [0.0]s) <body = inner (int64 j, bool g, float s) => (bool h, float t)
        { h = Identity(g)  v = Gather(column, j)  t = Add(s, v) }>""",
    ),
    "branching": loop(
        "y",
        "",
        "",
        "float[4] out",
        ROW
        + """v = Gather(column, i)  up = Greater(v, [0.0]s)  out = If(up) <then_branch = a () => (float[4] p)
        { p = Exp(row) }, else_branch = c () => (float[4] q) { q = Neg(row) }>""",
    ),
    "collected": COLLECT + "y = ConcatFromSequence<axis=0>(rows)",
    "collected and stacked": COLLECT + "y = ConcatFromSequence<axis=1, new_axis=1>(rows)",
    "collected and picked": COLLECT + "k = SequenceLength(rows)  j = Sub(k, [1]s)  y = SequenceAt(rows, j)",
    "split": "rows = SplitToSequence<keepdims=0>(kept) "
    + loop("y", "", "", "float[4] out", "out = SequenceAt(rows, i)"),
    "scan": scan(""),
    "scan backwards": scan("scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],"),
    "known turns": loop("y", ", kept", ", float[R,4] s", "float[R,4] t", "t = Tanh(s)", "[3]s, yes"),
    "many known turns": loop("y", ", kept", ", float[R,4] s", "float[R,4] t", "t = Add(s, kept)", "[66]s, yes"),
}
MAY_BE_EMPTY = {"stacked", "carried", "swapped", "lengthened", "known turns"}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_agrees_and_its_plans_serve_other_counts(name, fast_device, planned):
    model = on_kept(LOOPS[name])

    def agrees(count):
        assert_close(list(net.run(keeping(count)).values()), run_onnxruntime(model, keeping(count)))

    with weldnn.load(model, device=fast_device) as net:
        for count in 1, 5, ROWS, *([0] if name in MAY_BE_EMPTY else []):
            agrees(count)
        before = len(planned)
        for count in 3, 7, 10:
            agrees(count)
        assert len(planned) == before


@pytest.mark.parametrize("name", ["swapped", "lengthened", "branching", "scan"])
def test_a_loop_keeps_its_tensors_on_the_gpu(name, gpu):
    model = on_kept(LOOPS[name])
    with weldnn.load(model, device=gpu) as net:
        for count in 3, 2:
            assert_close(list(net.run(keeping(count)).values()), run_onnxruntime(model, keeping(count)))


SEQUENCES = {
    "items of different sizes": "empty = SequenceEmpty() "
    + loop(
        "s",
        ", empty",
        ", seq(float) p",
        "seq(float) q",
        "k = Unsqueeze(i, [0])  h = Slice(column, [0], k)  q = SequenceInsert(p, h)",
    )
    + "y = ConcatFromSequence<axis=0>(s)",
    "insert and erase": """s = SequenceConstruct(x, kept, x)  e = Exp(kept)  t = SequenceInsert(s, e, [-1]s)
        u = SequenceErase(t, [0]s)  v = SequenceErase(u)  y = ConcatFromSequence<axis=0>(v)""",
    "parts": "s = SplitToSequence<axis=1>(kept, [1, 3])  y = SequenceAt(s, [-1]s)",
    "chunks": "s = SplitToSequence(kept, [2]s)  y = SequenceAt(s, [-1]s)",
    "a branch on a count": """few = Less(count, [4]s)  y = If(few) <then_branch = a () => (float[A,B] p)
        { p = Transpose(kept) }, else_branch = b () => (float[C,D] q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences_and_branches(name, fast_device):
    model = on_kept(SEQUENCES[name])
    with weldnn.load(model, device=fast_device) as net:
        for count in 3, 6:
            assert_close(list(net.run(keeping(count)).values()), run_onnxruntime(model, keeping(count)))


def test_a_size_without_a_bound_shares_its_plan(device, planned):
    nodes = """f = ReduceMax<keepdims=0>(first)  g = Mul(f, [20.0]s)  k = Cast<to=7>(g)  j = Max(k, [1]s)
        side = Unsqueeze(j, [0])  sizes = Concat<axis=0>([1, 1], side, [5])  map = Reshape(x, [1, 1, 12, 4])
        y = Resize<mode="linear">(map, "", "", sizes)"""
    model = on_kept(nodes)
    with weldnn.load(model, device=device) as net:
        for count in 3, 6, 9:
            assert_close(list(net.run(keeping(count)).values()), run_onnxruntime(model, keeping(count)))
    assert len(planned) == 2


def test_an_engine_holds_loops(tmp_path):
    with weldnn.load(
        on_kept(LOOPS["nested"] + scan("").replace(" y =", " z ="), "float y, float z"), device="cpu"
    ) as net:
        expected = net.run(keeping(5))
        net.save(tmp_path / "m.weldnn")
    with weldnn.load(tmp_path / "m.weldnn", device="cpu") as net:
        np.testing.assert_equal(net.run(keeping(5)), expected)
