"""The examples in the README and the manual run, and their lists of names are whole."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from PIL import Image

import weldnn
from tests.formats.darknet.files import cfg, seeded_weights
from tests.formats.onnx.models import parse
from tests.jobs.conftest import MODELS as PICTURE_MODELS
from weldnn import cli
from weldnn.graph.activations import ACTIVATIONS
from weldnn.graph.scalar import FUNCTIONS
from weldnn.runtime.gpu import Gpu

ROOT = Path(__file__).parents[2]
MODEL = """g (float[n,3,224,224] x) => (float[n,1,1,1] y) <float[1,3,1,1] w = {1, 2, 3}> {
    features = Conv(x, w)  y = GlobalAveragePool(features) }"""
DEFINITION = cfg(
    "[convolutional] filters=16 size=3 activation=mish [convolutional] filters=6 size=1 stride=64 activation=linear "
    "[yolo] mask=0 anchors=40,40 classes=1 num=1",
    height=256,
    width=256,
)

pytestmark = pytest.mark.filterwarnings("ignore:weldnn runs on the CPU")


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.MULTILINE | re.DOTALL)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Small stand-ins for the files that the examples name, on a machine without a GPU, since they tune."""

    def no_gpu(index):
        raise weldnn.DeviceError("there is no GPU")

    monkeypatch.setattr(Gpu, "get", no_gpu)
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "model.onnx")
    Path("yolov4.cfg").write_bytes(DEFINITION)
    Path("yolov4.weights").write_bytes(seeded_weights(DEFINITION))
    Path("coco.names").write_text("dog\n")
    onnx.save(parse(PICTURE_MODELS["colours"]), "classifier.onnx")
    onnx.save(parse(PICTURE_MODELS["brightest"]), "segmenter.onnx")
    Path("photos").mkdir()
    for name in "dog.jpg", "cat.png", "photos/bird.png":
        Image.new("RGB", (64, 48), "brown").save(name)
    np.save("x.npy", np.ones((1, 3, 224, 224)))
    np.savez("z.npz", x=np.ones((2, 3, 224, 224)))


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/engines.md", "docs/production.md", "docs/quantisation.md"]
)
def test_python_examples(files, page):
    names = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    assert isinstance(names["net"], weldnn.Net)


def test_the_onnxruntime_example(files):
    """The second one would patch this process."""
    exec(blocks("docs/onnxruntime.md", "python")[0], names := {})
    assert names["y"].shape == (1, 1, 1, 1)


def test_picture_examples(files):
    """The last one needs Ray, and runs among its tests."""
    names = {}
    for block in blocks("docs/vision.md", "python")[:-1]:
        exec(compile(block, "docs/vision.md", "exec"), names)
    assert names["mask"].shape == (48, 64) and len(names["best"].labels) == 3


@pytest.mark.parametrize("page", ["README.md", "docs/engines.md", "docs/command.md", "docs/quantisation.md"])
def test_command_examples(files, page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("weldnn ")]
    assert lines
    for line in lines:
        arguments = shlex.split(line, comments=True)[1:]
        with pytest.raises(SystemExit) as stop:
            cli.main(arguments)
        assert stop.value.code == (1 if arguments == ["doctor"] else 0), line


def test_every_command_and_option_is_in_the_manual():
    for name, command in typer.main.get_command(cli.app).commands.items():
        page = text("docs/engines.md" if name == "build" else "docs/command.md")
        assert f"## {name}\n" in page
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("-")}
        assert options <= set(re.findall(r"-[-\w]+", page))


def test_every_activation_function_and_operator_is_in_the_manual():
    assert {*ACTIVATIONS, *FUNCTIONS, *weldnn.ops.__all__} <= set(re.findall(r"`(\w+)[`(]", text("docs/python.md")))
