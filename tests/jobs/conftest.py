import onnx
import pytest
from PIL import Image

from tests.cli.conftest import command, x  # noqa: F401
from tests.formats.onnx.models import parse
from tests.pictures.models import plain

MODELS = {
    "colours": """g (float[n,3,8,8] x) => (float[n,3] y) { mean = GlobalAveragePool(x)  y = Flatten(mean) }""",
    "brightest": "g (float[n,3,24,40] x) => (float[n,3,24,40] y) { y = Relu(x) }",
}
COLOURS = {"red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250)}


@pytest.fixture
def run(command, tmp_path):  # noqa: F811
    """`weldnn run` in a folder that has `MODELS`, their labels, and a picture of each colour under photos/."""
    for name, text in MODELS.items():
        onnx.save(parse(text), f"{name}.onnx")
    (tmp_path / "colours.txt").write_text("\n".join(COLOURS))
    (tmp_path / "photos/more").mkdir(parents=True)
    for name, path in zip(COLOURS, ["red.png", "more/green.JPG", "blue.tif"], strict=True):
        Image.fromarray(plain(COLOURS[name])).save(tmp_path / "photos" / path)
    return lambda line, *more, device="cpu": command(f"run --device {device} {line}", *more)
