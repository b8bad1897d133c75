"""Engines of format 1 must open in every later release. Never write `format_1.weldnn` again.

`format_1.txt` lists the records that such an engine may hold, with their fields. Add a line for a new operator. For a
changed one, leave its line, and add to `records.MIGRATIONS`.
"""

import dataclasses
import importlib
import pkgutil
import warnings
from pathlib import Path

import numpy as np

import weldnn
from tests.production.support import SHAPE, WEIGHTS, frame
from weldnn.engine import records
from weldnn.graph.op import Op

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


def test_every_record_of_format_1_can_still_be_made():
    for line in (HERE / "format_1.txt").read_text().splitlines():
        saved, *saved_fields = line.split()
        name, given = records.migrated(saved, dict.fromkeys(saved_fields))
        kind = records.class_named(name)
        assert kind, f"{saved} is gone"
        fields = dataclasses.fields(kind)
        needed = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
        assert needed <= set(given) <= {f.name for f in fields}, f"{saved} has other fields"


def operators(kind=Op):
    return {kind}.union(*map(operators, kind.__subclasses__()))


def test_every_operator_can_be_saved():
    for package in weldnn.graph, weldnn.formats:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    own = {kind for kind in operators() if kind.__module__.startswith(("weldnn.graph", "weldnn.formats"))}
    assert len(own) > 50
    assert [kind for kind in own if records.class_named(records.name_of(kind)) is not kind] == []
