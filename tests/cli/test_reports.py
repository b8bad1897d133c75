"""`weldnn inspect` and `weldnn bench`."""

import os
from pathlib import Path

import pytest

from tests.formats.darknet.files import cfg

DEFINITION = """
[net]
width=8
height=8
channels=8
[convolutional]
filters=16
size=3
pad=1
activation=leaky
"""


def test_inspect_reports_the_fused_plan(command):
    (report,) = command("inspect conv.onnx --shape 5x2x4x4 --json").records
    assert report["inputs"] == {"x": {"dtype": "float32", "shape": [5, 2, 4, 4]}}
    assert report["outputs"] == {"y": {"dtype": "float32", "shape": [5, 3, 4, 4]}}
    (conv,) = (launch for launch in report["launches"] if launch["flops"])
    assert len(conv["layers"]) == 2
    assert conv["flops"] == 2 * 5 * 16 * 2 * 3
    assert (report["memory"]["inputs"], report["memory"]["outputs"]) == (768, 1024)  # Rounded up to 256 bytes.


def test_inspect_needs_no_weights_and_follows_the_precision(command):
    Path("net.cfg").write_text(DEFINITION)
    assert "data: float32[1,8,8,8]" in command("inspect net.cfg").out

    def weights(arguments):
        return command(f"inspect net.cfg --json {arguments}").records[0]["memory"]["weights"]

    assert weights("-p fp16") < weights("-p fp32") == weights("-p fp16 --keep-fp32 conv_0")


@pytest.mark.parametrize("name", ["inspect", "bench -d cpu"])
def test_free_sizes_need_a_shape(command, name):
    assert command(f"{name} conv.onnx").refused("x: float32[n,2,4,4] has free sizes: give them with --shape")
    assert command(f"{name} conv.onnx --shape z=1x2x4x4").refused("no input 'z'")


@pytest.mark.parametrize("name", ["inspect", "bench -d cpu --runs 1"])
def test_a_model_fixed_at_one_picture_says_so(command, name):
    done = command(f"{name} single.onnx --shape 3x4")
    assert done.status == 0
    assert "fixed at batch 1" in done.err


def test_a_dump_has_every_stage_and_replaces_an_earlier_one(command):
    assert command("inspect conv.onnx --shape 1x2x4x4 --dump dump").status == 0
    graphs = [path.read_text() for path in sorted(Path("dump").glob("graph-*"))]
    assert len(graphs) > 3
    assert "float32[1,3,4,4]" in graphs[-1]
    assert len(graphs[-1].splitlines()) < len(graphs[1].splitlines())
    assert "output @ 0, 192 bytes" in Path("dump/buffers.txt").read_text()
    (kernel,) = Path("dump").glob("kernel-*-conv.py")
    assert "scalar.max" in kernel.read_text()
    assert kernel.name in Path("dump/launches.txt").read_text()
    assert command("inspect pair.onnx --dump dump").status == 0
    assert not kernel.exists()


def test_a_dump_shows_each_tensors_precision(command):
    Path("net.cfg").write_bytes(cfg("[convolutional] filters=8 size=3 activation=leaky " * 2))
    assert command("inspect net.cfg --precision bf16 --dump dump").status == 0
    (path,) = Path("dump").glob("graph-*-precision.txt")
    first, last = (line for line in path.read_text().splitlines() if "= conv" in line)
    assert (" as bf16 =" in first, " in bf16" in first) == (True, True)
    assert (" as " in last, " in bf16" in last) == (False, True)


def test_a_dump_leaves_other_files_alone(command):
    before = set(os.listdir())
    assert command("inspect pair.onnx --dump .").refused("holds other files")
    assert set(os.listdir()) == before


def test_bench_reports_each_step(command, device):
    (report,) = command(f"bench conv.onnx x.npy --device {device} --runs 2 --json").records
    assert (report["device"], report["runs"], report["inputs"]) == (device, 2, {"x": [1, 2, 4, 4]})
    assert (report["gpu_seconds"] is not None) == (device == "cuda")
    assert 0 < report["host_seconds"]["min"] <= report["host_seconds"]["median"] <= report["host_seconds"]["p99"]
    assert all(step["seconds"] > 0 for step in report["steps"])
    (conv,) = (step for step in report["steps"] if step["operation"].startswith("conv"))
    assert conv["flops"] == (None if device == "cpu" else 2 * 16 * 2 * 3)


def test_bench_takes_a_definition_with_random_weights(command, device):
    Path("net.cfg").write_text(DEFINITION)
    assert command(f"bench net.cfg -d {device}").refused("--weights random")
    shown = command(f"bench net.cfg -d {device} --weights random --runs 1").out
    assert "conv_0" in shown
    assert "Host to host" in shown
    assert ("TFLOP/s" in shown, "GPU time" in shown) == (device != "cpu", device == "cuda")


def test_bench_names_an_input_that_does_not_suit(command):
    assert command("bench pair.onnx x.npy -d cpu").refused("x.npy: the model has inputs")
    assert command("bench conv.onnx x.npy --shape 1x2x4x4").refused("leave --shape out")
