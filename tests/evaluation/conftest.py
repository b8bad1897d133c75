import onnx
import pytest

from tests.cli.conftest import command, x  # noqa: F401
from tests.formats.onnx.models import parse
from tests.jobs.conftest import COLOURS, MODELS

# A YOLOv8 head with two boxes in a 100 x 100 input. The first is of class 0 and as sure as the picture is red, and the
# second of class 1 and as sure as it is green.
BOXES = """g (float[n,3,100,100] x) => (float[n,6,2] y)
    <float[3,12] w = {0,0,0,0,0,0,0,0,1,0,0,0, 0,0,0,0,0,0,0,0,0,0,0,1, 0,0,0,0,0,0,0,0,0,0,0,0},
     float[12] b = {30,70, 30,60, 40,20, 20,40, 0,0, 0,0}, int64[3] sizes = {-1, 6, 2}> {
    mean = GlobalAveragePool(x)  flat = Flatten(mean)  rows = Gemm(flat, w, b)  y = Reshape(rows, sizes) }"""


@pytest.fixture
def evaluate(command, tmp_path):  # noqa: F811
    """`weldnn eval` in a folder that has a classifier of colours, `BOXES`, and the labels of both."""
    onnx.save(parse(MODELS["colours"]), "colours.onnx")
    onnx.save(parse(MODELS["brightest"]), "brightest.onnx")
    onnx.save(parse(BOXES), "boxes.onnx")
    (tmp_path / "colours.txt").write_text("\n".join(COLOURS))
    (tmp_path / "boxes.txt").write_text("cat\ndog")
    return lambda line, *more, device="cpu": command(f"eval --device {device} {line}", *more)


@pytest.fixture(autouse=True)
def briefly_timed(monkeypatch):
    monkeypatch.setattr("weldnn.evaluation.outcome._TIMED_SECONDS", 0.01)
