"""`weldnn check`."""

import numpy as np
import onnx
import pytest

import weldnn
from tests.onnx.models import parse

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
