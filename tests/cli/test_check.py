"""`weldnn check`."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import parse
from weldnn.devices.interpret import InterpretedProgram
from weldnn.graph.options import Options
from weldnn.net import comparison

LOUD = """g (float[1,2,4,4] x) => (float[1,1,4,4] y)
    <float[2,2,1,1] mix = {1, 1, 1, -1}, float[2,2,1,1] up = {9000, 0, 0, 9000}, float[1,2,1,1] down = {0.001, 0.002}> {
    quiet = Conv(x, mix)  loud = Conv(quiet, up)  kept = Abs(loud)  y = Conv(kept, down) }"""


@pytest.fixture
def check(command):
    onnx.save(parse(LOUD), "loud.onnx")
    return lambda line: command(f"check {line}")


def test_agreement(check, kernel_device):
    done = check(f"conv.onnx --shape 2x2x4x4 -d {kernel_device} -p fp16 --json")
    (record,) = done.records
    assert (done.status, record["agrees"], record["departure"]) == (0, True, None)
    assert 1e-5 < record["outputs"]["y"]["error"] < 2e-3


def test_an_overflow_is_named_and_mended(check, kernel_device, x):
    done = check(f"loud.onnx x.npy -d {kernel_device} -p fp16")
    assert done.status == 1
    assert "loud, kept (conv" in done.out
    assert "overflow: it reaches 1.44e+05" in done.out
    remedy = done.out.splitlines()[-1].removeprefix("Remedy").strip()
    assert remedy == "--keep-fp32 loud"
    assert check(f"loud.onnx x.npy -d {kernel_device} -p fp16 {remedy}").status == 0
    with weldnn.load("loud.onnx", device=kernel_device, precision="fp16", keep_fp32=["loud"]) as net:
        np.testing.assert_allclose(net.run(x)["y"], weldnn.load("loud.onnx", device="cpu").run(x)["y"], rtol=1e-3)


def test_an_input_that_overflows_takes_several_layers(check, kernel_device, x):
    np.save("far.npy", x * 1e4)
    (record,) = check(f"loud.onnx far.npy -d {kernel_device} -p fp16 --json").records
    assert (record["agrees"], record["departure"]["layers"], record["remedy"]) == (False, ["quiet"], ["quiet", "loud"])


def test_a_tolerance_finds_rounding(check, kernel_device):
    done = check(f"loud.onnx -d {kernel_device} -p bf16 --tolerance 1e-5")
    assert done.status == 1
    assert "quiet (conv" in done.out
    assert "an error of 0.00" in done.out


def test_shapes_that_depend_on_values(check, kernel_device):
    onnx.save(parse("g (float[1,2,4,4] x) => (int64[4,n] y) { kept = Relu(x)  y = NonZero(kept) }"), "count.onnx")
    assert check(f"count.onnx x.npy -d {kernel_device}").status == 0


CHOOSERS = {
    "top k": "v, i = TopK(s, three)",
    "smallest k": "n = Neg(s)  v, i = TopK<largest = 0>(n, three)",
    "argmax": "i = ArgMax<axis = -1, keepdims = 0>(s)",
    "argmin": "n = Neg(s)  i = ArgMin<axis = -1>(n)",
    "pooling": "v, i = MaxPool<kernel_shape = [4], strides = [4]>(s)",
    "suppression": "kept = NonMaxSuppression(boxes, s, three, half)  i = Gather<axis = 1>(kept, two)",
}
ENDINGS = {"indices": "y = Identity(i)", "gathered": "y = Gather(table, i)"}
NEAR_TIES = [0.25, 0.5, 0.5001, -1, 0.1, 0.100003, 0, -0.5]
"""Half precision cannot tell either pair apart, and so takes the first of each, which is the lesser."""


def save_chooser(body, scores):
    """The boxes are disjoint, but for the two best, of which the better suppresses the other."""
    boxes = ", ".join(f"0, {left}, 1, {left + 1}" for left in (0, 2, 2, 4, 6, 8, 10, 12))
    constants = f"""<float[1,1,1] w = {{1}}, int64[1] three = {{3}}, int64 two = {{2}}, float half = {{0.5}},
        float[8] table = {{3, -1, 4, -2, 5, -9, 2, 6}}, float[1,8,4] boxes = {{{boxes}}}>"""
    model = parse(f"g (float[1,1,8] x) => (float y) {constants} {{ s = Conv(x, w)  {body} }}")
    model.graph.output[0].ClearField("type")
    onnx.save(model, "chooser.onnx")
    np.save("scores.npy", np.float32([[scores]]))
    return "chooser.onnx scores.npy -p fp16 --json"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("chooser", CHOOSERS)
def test_a_near_tie_may_go_either_way(check, kernel_device, chooser, ending):
    line = save_chooser(f"{CHOOSERS[chooser]}  {ENDINGS[ending]}", NEAR_TIES) + f" -d {kernel_device}"
    assert check(line).status == 0
    assert check(f"{line} --tolerance 1e-5").status == 1, "the tie went the reference's way"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("chooser", CHOOSERS)
def test_a_choice_that_is_no_tie_is_a_departure(check, monkeypatch, chooser, ending):
    """The device ranks the scores reversed, in a row whose mask is far larger than any of them."""
    real = InterpretedProgram.run
    monkeypatch.setattr(InterpretedProgram, "run", lambda self, feeds: real(self, {"x": feeds["x"][..., ::-1].copy()}))
    line = save_chooser(f"{CHOOSERS[chooser]}  {ENDINGS[ending]}", [-6e4, 0.5, 0.9, 0.2, 0.6, 0.1, 0.3, -6e4])
    assert check(f"{line} -d interpret").status == 1


@pytest.mark.parametrize("wrong", [0, 1, 299, 300, -1], ids=["repeated", "not as large", "last", "past", "negative"])
def test_one_wrong_index_among_ties_is_a_departure(monkeypatch, wrong):
    def run(self, feeds):
        results = real(self, feeds)
        for array in results.values():
            array[..., -1] = wrong
        return results

    real = InterpretedProgram.run
    model = parse("g (float[300] x) => (int64[100] i) <int64[1] k = {100}> { v, i = TopK(x, k) }")
    arguments = weldnn.formats.read(model), {"x": np.float32([1, 0] * 150)}, "interpret", Options("fp16")
    assert comparison.compare(*arguments).agrees
    monkeypatch.setattr(InterpretedProgram, "run", run)
    assert not comparison.compare(*arguments).agrees


@pytest.mark.parametrize(
    "body",
    [
        "y = NonMaxSuppression(boxes, s, eight, half, tenth)",
        "far = Mul(s, big)  shift = Gather<axis = 2>(far, four)  moved = Mul(slid, shift)  all = Add(boxes, moved)"
        "  y = NonMaxSuppression(all, s, eight, third)",
    ],
    ids=["of the score", "of the overlap"],
)
def test_a_near_tie_with_a_threshold_of_suppression(check, kernel_device, body):
    """In half precision the fifth score is below 0.1, and so the second box slides by less than half its width."""
    slid = ", ".join(["0"] * 4 + ["0, 1, 0, 1"] + ["0"] * 24)
    constants = f"""eight = Constant<value_ints = [8]>()  tenth = Constant<value_float = 0.1>()
        four = Constant<value_int = 4>()  big = Constant<value_float = 5.0>()
        third = Constant<value_float = 0.333333>()  slid = Constant<value = float[1,8,4] {{{slid}}}>()"""
    line = save_chooser(f"{constants}  {body}", [0.05, 0.8, 0.9, 0.02, 0.100003, 0.04, 0.03, 0.01])
    assert check(f"{line} -d {kernel_device}").status == 0
    assert check(f"{line} -d {kernel_device} --tolerance 1e-6").status == 1, "the tie went the reference's way"


def test_a_tie_is_not_blamed_for_what_goes_wrong_after_it(check, kernel_device):
    body = """v, i = TopK(s, three)  picked = Gather(table, i)  far = Constant<value = float[1,1,1] {60000}>()
        loud = Conv(picked, far)  kept = Abs(loud)  y = Conv(kept, w)"""
    (record,) = check(f"{save_chooser(body, NEAR_TIES)} -d {kernel_device}").records
    assert (record["departure"]["layers"], record["remedy"]) == (["loud", "kept"], ["loud"])


def test_the_cpu_says_nothing_about_half_precision(check):
    done = check("loud.onnx x.npy -d cpu -p fp16")
    assert "cpu in fp32 agrees" in done.out
    assert "says nothing about fp16" in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv.onnx", "give them with --shape"),
        ("conv.onnx x.npy --shape 1x2x4x4", "leave --shape out"),
        ("single.onnx x.npy", "x.npy: "),
        ("loud.onnx --keep-fp32 lout", "did you mean 'loud'"),
    ],
)
def test_refusals(check, line, message):
    assert check(f"{line} -d cpu").refused(message)
