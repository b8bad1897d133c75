"""Random numbers: which they are, and when they change."""

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import normal, one_node, parse, run
from tests.toolchain.test_compile import compile_all
from weldnn import ModelError
from weldnn import onnxruntime as ort
from weldnn.compiler import planner
from weldnn.formats.onnx import read
from weldnn.graph.options import Options
from weldnn.graph.trace import specialize
from weldnn.graph.types import RUN
from weldnn.kernels.common.call import Target

NOISE = "g (float[1,3,n] x) => (float[1,3,n] y) { z = RandomNormalLike(x)  y = Add(x, z) }"
NOISY = parse(NOISE)
ZEROS = np.zeros((1, 3, 8), np.float32)


def splitmix(seed, index):
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def drawn(op_type, *inputs, **attributes):
    return run(*one_node(op_type, *inputs, opset=22, **attributes))[0]


def test_every_device_gives_splitmix64s_numbers_for_the_seed_and_the_run(device):
    assert [splitmix(1234567, index) for index in (0, 1)] == [6457827717110365317, 3203168211198807973]
    model, _ = one_node("RandomUniform", shape=[2, 3, 5], seed=1.0)
    with weldnn.load(model, device=device) as net:
        assert net.inputs == []
        for number in range(3):
            bits = [splitmix(splitmix(0x3F800000, number), index) >> 41 for index in range(30)]
            np.testing.assert_array_equal(net.run({})["y0"], (np.reshape(bits, (2, 3, 5)) + 0.5) / 2**23)


def test_noise_is_the_cpus_and_takes_one_launch(kernel_device):
    with weldnn.load(NOISY, device=kernel_device) as net:
        np.testing.assert_allclose(net.run(ZEROS)["y"], run(NOISY, ZEROS)[0], atol=1e-5)
        assert len(net.profile(ZEROS)) == 1


@pytest.mark.parametrize("arch", [75, 90])
def test_noise_in_bfloat16_compiles_without_a_division(arch):
    graph = specialize(read(parse(NOISE.replace("float", "bfloat16"))), {"x": ZEROS.shape, RUN.name: (1, 1)})
    lowered = planner.lower(graph, Options(), Target(arch))
    (compiled,) = compile_all(planner.assemble(lowered, planner.untuned(lowered, Target(arch))).plan.kernels, arch)
    assert "div.u64" not in compiled[0]["ptx"]


def test_distributions():
    x = drawn("RandomNormal", shape=[200, 500], mean=3.0, scale=2.0)
    np.testing.assert_allclose(np.quantile(x, [0.02275, 0.15866, 0.5, 0.84134, 0.97725]), [-1, 1, 3, 5, 7], atol=0.05)
    assert abs(np.corrcoef(x[:, 1:].ravel(), x[:, :-1].ravel())[0, 1]) < 0.01
    x = drawn("RandomUniformLike", np.zeros(100_000, np.int8), low=-2.0, high=6.0, dtype=10)
    assert x.dtype == np.float16
    np.testing.assert_allclose(np.quantile(x, [0, 0.25, 0.5, 1]), [-2, 0, 2, 6], atol=0.05)
    x = drawn("Bernoulli", np.tile(np.float32([0, 0.2, 1]), (50_000, 1)), dtype=9)
    assert (x.dtype, x[:, 0].any(), x[:, 2].all(), x[:, 1].mean()) == (bool, False, True, pytest.approx(0.2, abs=0.01))
    x = drawn("Multinomial", np.float32([[0, np.log(3), -np.inf], [50, 50, 50]]), sample_size=30_000)
    assert x.dtype == np.int32
    shares = [np.bincount(row, minlength=3) / len(row) for row in x]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [1 / 3] * 3], atol=0.01)


def test_nodes_differ_unless_they_have_one_seed():
    model = parse("""g (float[9] x) => (float[9] a, float[9] b, float[9] c, float[9] d, float[9] e) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomNormalLike<seed=0.0>(x)
        d = RandomNormalLike<seed=0.5>(x)  e = RandomNormalLike<seed=0.5>(x) }""")
    *others, last = run(model, normal(9))
    assert len(np.unique(others)) == 36
    np.testing.assert_array_equal(others[-1], last)


def test_each_run_draws_anew_and_each_load_starts_again(cpu_or_gpu, tmp_path):
    with weldnn.load(NOISY, device=cpu_or_gpu, shapes=ZEROS.shape) as net:
        runs = np.concatenate([net.run(ZEROS)["y"] for _ in range(3)])
        assert len(np.unique(runs)) == runs.size
        net.save(tmp_path / "noisy.weldnn")
    with weldnn.load(tmp_path / "noisy.weldnn", device=cpu_or_gpu) as net:
        assert [spec.name for spec in net.inputs] == ["x"]
        np.testing.assert_array_equal(np.concatenate([results["y"] for results in net.map([ZEROS] * 3)]), runs)
    with weldnn.load(NOISY, device=cpu_or_gpu) as net:  # It is fixed at batch 1, so each picture is a run.
        np.testing.assert_array_equal(net.run(ZEROS.repeat(3, 0))["y"], runs)


@pytest.mark.parametrize("turns", [3, 70])
def test_each_turn_of_a_loop_draws_anew(turns):
    model = parse(f"""g (float[2] x) => (float[n,2] y) <int64 n = {{{turns}}}> {{
        y = Loop(n, "") <body = turn (int64 i, bool c) => (bool again, float[2] z) {{
            again = Identity(c)  z = RandomUniformLike<seed=1.0>(x) }}> }}""")
    key = splitmix(0x3F800000, 0)
    bits = [[splitmix(splitmix(key, turn), index) >> 41 for index in range(2)] for turn in range(turns)]
    np.testing.assert_array_equal(run(model, normal(2))[0], (np.array(bits) + 0.5) / 2**23)


def test_noise_may_have_a_shape_that_depends_on_the_data():
    model = parse("g (float[5] x) => (float[1,n] y) { at = NonZero(x)  y = RandomUniformLike<dtype=1>(at) }")
    some, all = (run(model, np.float32(x))[0] for x in ([1, 0, 1, 0, 0], [1] * 5))
    np.testing.assert_array_equal(some, all[:, :2])


def test_the_other_ways_in_see_only_the_models_own_inputs():
    data, wanted = NOISY.SerializeToString(), run(NOISY, ZEROS)[0]
    session = ort.InferenceSession(data, providers=["CPUExecutionProvider"])
    assert [x.name for x in session.get_inputs()] == ["x"]
    first, second = (session.run(None, {"x": ZEROS})[0] for _ in range(2))
    assert (first == wanted).all() and (second != wanted).all()
    net = weldnn.dnn.readNetFromONNX(np.frombuffer(data, np.uint8))
    net.setPreferableTarget(weldnn.dnn.DNN_TARGET_CPU)
    net.setInput(ZEROS)
    np.testing.assert_array_equal(net.forward(), wanted)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("y = RandomNormal<shape=[2,-1]>()", r"cannot draw numbers of shape \(2, -1\)"),
        ("y = RandomNormal<shape=[2], dtype=7>()", "it gives floats, not int64"),
        ("y = Multinomial(x)", "it takes a matrix"),
        (
            "s = SplitToSequence(x)  t = SequenceMap(s) <body = f (float[1] p) => (float[1] q) { q = Bernoulli(p) }>"
            "y = ConcatFromSequence<axis=0>(t)",
            "random numbers inside SequenceMap are not supported",
        ),
    ],
)
def test_what_cannot_be_drawn(text, reason):
    with pytest.raises(ModelError, match=reason):
        weldnn.load(parse(f"g (float[2] x) => (float[2] y) {{ {text} }}"), device="cpu")
