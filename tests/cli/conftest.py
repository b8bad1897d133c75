import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tests.formats.onnx.models import parse
from weldnn.cli import main

MODELS = {
    "conv": """g (float[n,2,4,4] x) => (float[n,3,4,4] y) <float[3,2,1,1] w = {1, 1, 1, -1, -2, 0}> {
        inner = Conv(x, w)  y = Relu(inner) }""",
    "pair": "g (float[2] a, float[2] b) => (float[2] file, float[2] ratio) { file = Add(a, b)  ratio = Div(a, b) }",
    "single": """g (float[1,4] x) => (float[1,2,2] y) <int64[3] sizes = {1, 2, 2}> {
        square = Reshape(x, sizes)  y = Relu(square) }""",
}


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.out.splitlines()]

    def refused(self, message):
        """Whether the command failed with one line that says this."""
        return self.status == 1 and len(self.err.splitlines()) == 1 and message in self.err


@pytest.fixture
def x():
    return np.arange(-16, 16, dtype=np.float32).reshape(1, 2, 4, 4)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, x):
    """Runs a command line in a folder that has `MODELS` as ONNX files, and x.npy."""
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        onnx.save(parse(text), f"{name}.onnx")
    np.save("x.npy", x)

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return Done(stop.value.code, *capsys.readouterr())

    return run
