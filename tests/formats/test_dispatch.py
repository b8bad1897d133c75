"""Telling a model's format, and the mistakes that people make in naming its files."""

import subprocess
import sys
from pathlib import Path

import pytest

import weldnn
from tests.formats.darknet.files import cfg, weights
from weldnn import ModelError, formats
from weldnn.formats.source import Source

KINDS = {".cfg": "darknet", ".prototxt": "caffe", ".onnx": "onnx", ".weights": ".weights", ".caffemodel": ".caffemodel"}
KINDS |= {".tflite": "tflite", ".pb": "tensorflow"}


def test_every_real_file_is_told_by_its_content(data):
    paths = [path for path in data.rglob("*") if path.suffix in KINDS]
    assert {path.suffix for path in paths} == set(KINDS)
    for path in paths:
        assert formats.kind_of(Source.open(path.read_bytes())) == KINDS[path.suffix], path
    for path in [*(data / "images").iterdir(), *(data / "labels").iterdir()]:
        assert formats.kind_of(Source.open(path)) is None, path


@pytest.mark.parametrize(
    ("model", "stored", "message"),
    [
        ("a.weights", None, r"only weights; give Darknet's \.cfg"),
        ("a.weights", "a.cfg", "only weights"),
        ("a.CAFFEMODEL", None, r"only weights; give Caffe's \.prototxt"),
        ("a.cfg", "a.CAFFEMODEL", r"are a \.weights file, not \.caffemodel"),
        ("a.cfg", "a.cfg", r"are a \.weights file, not \.cfg"),
        ("a.onnx", "a.weights", "holds its own weights"),
        ("a.pt", None, "PyTorch models are not supported; export it to ONNX"),
        ("notes.txt", None, "not an ONNX model, a Darknet"),
        ("missing.cfg", None, "cannot read the model"),
        ("a.cfg", "missing.weights", "cannot read the weights"),
        ("a.cfg", "empty.weights", "empty"),
        ("a.cfg", "pointer.weights", "Git LFS"),
        ("page.cfg", None, "HTML"),
        (".", None, "cannot read the model"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, model, stored, message):
    contents = {
        "a.cfg": cfg("[dropout]"),
        "empty.weights": b"",
        "notes.txt": b"hello",
        "pointer.weights": b"version https://git-lfs.github.com/spec/v1\n",
        "page.cfg": b"\n<!DOCTYPE html>",
    }
    for name, content in (dict.fromkeys(["a.weights", "a.CAFFEMODEL", "a.onnx", "a.pt"], weights()) | contents).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message) as caught:
        formats.read(tmp_path / model, stored and tmp_path / stored)
    assert str(tmp_path) in str(caught.value)


def test_other_objects():
    b = weldnn.Builder()
    graph = b.build(b.input("x", (1,)) + 1)
    assert formats.read(graph) is graph
    with pytest.raises(ModelError, match="its own weights"):
        formats.read(graph, "random")
    with pytest.raises(ModelError, match="not int"):
        formats.read(5)


def test_a_darknet_model_imports_neither_onnx_nor_opencv():
    script = f"""
import sys
from weldnn import dnn
dnn.readNetFromDarknet({cfg("[dropout]")!r})
print(sorted({{"onnx", "cv2", "google.protobuf"}} & set(sys.modules)))
"""
    source = Path(weldnn.__file__).parent.parent
    assert subprocess.check_output([sys.executable, "-c", script], cwd=source, text=True).strip() == "[]"
