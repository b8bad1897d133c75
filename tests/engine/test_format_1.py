"""Engines of format 1 must open in every later release. Never write `format_1.weldnn` again.

`format_1.txt` lists the records that such an engine may hold, with their fields. Add a line for a new operator. For a
changed one, leave its line, and add to `names.MIGRATIONS`. `format_1_onnx.txt` lists the attributes of each ONNX
operator, from an opset on.
"""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

import weldnn
from tests.net.support import SHAPE, WEIGHTS, frame
from weldnn.engine import names
from weldnn.formats.onnx import table
from weldnn.plan.plan import Schedule

HERE = Path(__file__).parent


def test_an_engine_of_format_1_gives_its_answers(cpu_or_gpu):
    """It came from an ONNX model, and its table says that its plans are for a T4."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        net = weldnn.load(HERE / "format_1.weldnn", device=cpu_or_gpu)
    assert any("built for Tesla T4" in str(warning.message) for warning in warned) == (cpu_or_gpu == "cuda")
    with net:
        assert (net.precision, net.metadata) == ("fp16", {"classes": "cat,dog"})
        assert list(map(str, net.inputs + net.outputs)) == ["x: float32[n,4,4,8]", "y: float32[n,64]"]
        y = net.run(frame())["y"]
    mixed = np.maximum(np.einsum("kc,nchw->nkhw", WEIGHTS, frame()), 0)
    np.testing.assert_array_equal(y, mixed.reshape(SHAPE[0], 8, 2, 2, 4, 2).max((3, 5)).reshape(-1, 64) / 2)


def pinned(file):
    return [line.split() for line in (HERE / file).read_text().splitlines()]


def saved_fields(kind):
    return [field for field in dataclasses.fields(kind) if field.metadata.get("saved", True)]


def class_saved_as(name):
    return names._class(*names._PLACES[name])


def test_every_record_of_format_1_can_still_be_made():
    for saved, *written in pinned("format_1.txt"):
        name, given = names.MIGRATIONS.get(saved, lambda fields, saved=saved: (saved, fields))(dict.fromkeys(written))
        fields = saved_fields(class_saved_as(name))
        needed = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
        assert needed <= set(given) <= {f.name for f in fields}, f"{saved} has other fields"


def test_every_onnx_attribute_of_format_1_is_still_read():
    for op_type, opset, *attributes in pinned("format_1_onnx.txt"):
        converter = table.find(op_type, int(opset))
        assert converter and set(attributes) <= converter.attributes.keys(), f"{op_type} of opset {opset} has changed"


def test_plans_are_laid_out_as_in_format_1():
    """If this fails, either keep the layout or change `plans.LAYOUT`. Saved plans get a new field's default."""
    for saved, *written in pinned("format_1.txt"):
        if saved.startswith("plan."):
            fields = saved_fields(class_saved_as(saved))
            assert [field.name for field in fields[: len(written)]] == written
            assert all(field.default in (0, ()) for field in fields[len(written) :])
    flags = {"BACKWARDS": 1, "RELEASE_EARLY": 2, "RELEASE_LATE": 4, "PREFETCH": 8, "OVERLAP": 16}
    assert {name: Schedule[name] for name in flags} == flags
