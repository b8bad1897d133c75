"""`weldnn --layers`."""

from pathlib import Path

from tests.formats.test_custom import HED, forget_definitions  # noqa: F401

LAYERS = """from tests.formats.test_custom import CentreCrop
from weldnn import dnn
dnn.registerLayer("Crop", CentreCrop)"""


def test_reports_show_the_step_on_the_host(command, stand_in):
    Path("hed.prototxt").write_bytes(HED)
    Path("layers.py").write_text(LAYERS)
    for line, part in ("inspect", "launches"), ("bench --weights random -d cuda --runs 1", "steps"):
        steps = command(f"--layers layers.py {line} hed.prototxt --json").records[0][part]
        assert [step["operation"] for step in steps if "crop" in step["layers"]] == ["Crop in Python, on the host"]
        assert {"wide", "sum"} <= {name for step in steps for name in step["layers"]}
    assert "Crop in Python, on the host" in command("inspect hed.prototxt").out
