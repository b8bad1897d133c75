"""Engines of format 1 must open in every later release. Never write `format_1.weldnn` again.

`format_1.txt` lists the records that such an engine may hold, with their fields. Add a line for a new operator. For a
changed one, leave its line, and add to `names.MIGRATIONS`. `format_1_onnx.txt` lists the attributes of each ONNX
operator, from an opset on.
"""

import dataclasses
import importlib
import pkgutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import weldnn
from tests.net.support import SHAPE, WEIGHTS, assert_mixed, frame, mixer
from weldnn.engine import names, plans, records
from weldnn.formats.onnx import table
from weldnn.graph.custom import HostLayer
from weldnn.graph.op import Op
from weldnn.graph.ops.heads import Apply
from weldnn.graph.ops.preprocessing import Prepare, ReadPictures
from weldnn.net import ties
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


def test_plans_are_laid_out_as_their_number_says():
    """If this fails, either keep the layout or change `plans.LAYOUT`."""
    added = {"plan.plan.Descriptor": ["box"], "plan.plan.Launch": ["shared", "cluster"]}
    for saved, *written in pinned("format_1.txt"):
        if saved.startswith("plan."):
            assert [field.name for field in saved_fields(class_saved_as(saved))] == written + added.get(saved, [])
    flags = {"BACKWARDS": 1, "RELEASE_EARLY": 2, "RELEASE_LATE": 4, "PREFETCH": 8, "OVERLAP": 16, "KEEP_SHARED": 32}
    assert {flag.name: flag.value for flag in Schedule} == flags
    assert plans.LAYOUT == 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_plans_of_the_first_layout_run_as_they_were_saved(stand_in, monkeypatch, tmp_path):
    first = {saved: written for saved, *written in pinned("format_1.txt") if saved.startswith("plan.")}

    def encode(value, writer, whole=records.encode):
        if isinstance(data := whole(value, writer), dict) and data.get("class") in first:
            data["fields"] = {name: data["fields"][name] for name in first[data["class"]]}
        return data

    with monkeypatch.context() as patch, weldnn.load(mixer(), device="cuda", shapes=[SHAPE]) as net:
        patch.setattr(plans, "LAYOUT", 2212114378)
        patch.setattr(records, "encode", encode)
        net.save(tmp_path / "e")
    assert b'"traffic"' in (contents := (tmp_path / "e").read_bytes()) and b'"cluster"' not in contents
    with weldnn.load(tmp_path / "e", device="cuda") as net:
        assert_mixed(net.run(frame()), frame())


def operators(kind=Op):
    return {kind}.union(*map(operators, kind.__subclasses__()))


def test_every_operator_has_a_saved_name_that_is_pinned():
    for module in pkgutil.walk_packages(weldnn.__path__, "weldnn."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    own = {kind for kind in operators() if kind.__module__.startswith("weldnn.")}
    own.remove(ties._Following)  # It exists only while a reference is worked out.
    own -= {Apply, Prepare, ReadPictures}  # They call code or read by address, which a file must not make weldnn do.
    own.remove(HostLayer)  # It is the user's code.
    listed = {line[0] for line in pinned("format_1.txt")}
    assert len(own) > 50
    assert [kind for kind in own if names.name_of(kind) not in listed] == []
    assert all(names.name_of(class_saved_as(name)) == name for name in names._PLACES)
