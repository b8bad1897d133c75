"""The benchmark's exports compute what its reference does."""

import numpy as np
import pytest

import weldnn
from benchmarks import networks, report
from benchmarks.cases import GROUPS
from benchmarks.peer import relative_error

torch_network = pytest.importorskip("benchmarks.torch_network", reason="PyTorch is missing")


@pytest.mark.parametrize("name", ["yolo11n", "densenet121"])
def test_an_export_takes_any_batch_and_gives_the_reference(name, tmp_path, monkeypatch):
    monkeypatch.setitem(networks.NETWORKS, name, (networks.NETWORKS[name][0], (3, 64, 96)))
    torch_network.export(networks.recipe_of(name, 1), path := tmp_path / "model.onnx")
    references = torch_network.Network(networks.recipe_of(name, networks.DISTINCT)).arrays()
    with weldnn.load(path, device="cpu") as net:
        outputs = net.run(networks.pictures_for(name, 4)).values()
    assert relative_error(outputs, [np.resize(y, (4, *y.shape[1:])) for y in references]) < 1e-5


def test_the_headline_says_when_it_leaves_cases_out():
    rows = {str(case): {"xla": 6.0, "torch_graph": 8.0, "seconds": 3.0, "untuned": 4.0} for case in GROUPS["networks"]}
    del rows["vit_b16:32:fp16"]["untuned"]
    expected = "**2.00× tuned**, over all 18 cases, and **1.50× untuned**, over 17 of the 18 cases."
    assert report.headline({"cases": rows}).endswith(expected)
