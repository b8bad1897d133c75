"""The job on a local Ray gives what one process does."""

import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import weldnn
from tests.examples.test_manual import blocks
from tests.jobs.test_resume import interrupted
from tests.pictures import models
from tests.pictures.test_pasting import instances
from weldnn.graph.ops.preprocessing import SHOWN
from weldnn.jobs.files import find
from weldnn.jobs.ray import run_on_ray
from weldnn.vision import Classifier, Detector, on_ray


@pytest.fixture
def photos(run, monkeypatch):
    """Forty more in photos/, and a bad one among them."""
    pytest.importorskip("ray.data")
    monkeypatch.setenv("PYTHONPATH", str(Path(weldnn.__file__).parents[1]), os.pathsep)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or other tests leave the workers no time.
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", "120")
    for index, colour in enumerate(models.noise(40, 3)):
        Image.fromarray(models.plain(colour, 20 + index)).save(f"photos/{index:02}.png")
    Path("photos/17.jpg").write_text("no picture")


def test_the_command_gives_the_results_of_one_process(run, photos):
    """It goes on with a job that one process began."""
    from pyarrow import parquet

    weldnn.load(models.detector("yolov8"), device="cpu").save("boxes.engine")
    if importlib.util.find_spec("av"):
        models.write_video("photos/20.mp4", models.noise(5, 3))
    line = "boxes.engine photos --labels colours.txt --capacity 50 --json --output out"
    arguments = [sys.executable, "-m", "weldnn", "run", *line.split(), "--device", "cpu"]
    interrupted(run, f"{line} --results all.parquet", 5)
    more = "--ray --workers 2 --results all.parquet --resume"
    done = subprocess.run([*arguments, *more.split()], capture_output=True, text=True)
    drawn = {path: path.read_bytes() for path in Path("out").rglob("*.png")}
    alone = run(line)
    assert done.returncode == alone.status == 1, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == alone.records[5:]
    assert models.without_nulls(parquet.read_table("all.parquet").to_pylist()) == alone.records
    assert len(drawn) == 41 and all(path.read_bytes() == content for path, content in drawn.items())
    assert "photos/17.jpg: this is not a picture" in done.stderr and "raise --capacity" in done.stderr
    assert done.stderr.count("raise --capacity") == 1


def test_no_picture_is_lost_when_a_worker_is_killed_midway(run, photos, tmp_path, monkeypatch):
    """It runs the manual's example, with a classifier that dies once."""
    import ray
    from pyarrow import parquet

    class Doomed(Classifier):
        def __init__(self, model, **options):
            super().__init__(model, device="cpu", **options)

        def _results(self, outputs, table):
            if 45 in table[:, SHOWN] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super()._results(outputs, table)

    os.rename("colours.onnx", "classifier.onnx")
    expected = run("classifier.onnx --json", tmp_path / "photos").records
    monkeypatch.setattr(weldnn.vision, "on_ray", functools.partial(on_ray, workers=1, gpus=0))
    try:
        exec(blocks("docs/vision.md", "python")[-1], {"Classifier": Doomed})
        # A local Ray keeps to this machine.
        assert [node["NodeManagerAddress"] for node in ray.nodes()] in (["127.0.0.1"], ["::1"])
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert "dashboard" not in ray._private.worker._global_node.all_processes
    finally:
        ray.shutdown()
    assert Path("killed").exists() and len(expected) == 44
    rows = models.without_nulls(parquet.read_table("results").sort_by("input").to_pylist())
    assert rows == sorted(expected, key=lambda row: row["input"])


def test_a_file_that_kills_its_workers_becomes_a_fault(run, photos, tmp_path):
    deaths = tmp_path / "deaths"

    class Doomed(Classifier):
        def __init__(self, model, **options):
            super().__init__(model, **options)

        def _results(self, outputs, table):
            if 45 in table[:, SHOWN]:
                with deaths.open("a") as file:
                    file.write("x")
                os.kill(os.getpid(), signal.SIGKILL)
            return super()._results(outputs, table)

    error = "photos/25.png: each worker that ran it died, by a crash or for lack of memory"
    expected = run("colours.onnx photos --json").records
    expected[26] = {"input": "photos/25.png", "error": error}
    make = functools.partial(Doomed, tmp_path / "colours.onnx", device="cpu")
    assert list(run_on_ray(make, find(["photos"]), None, 1, lambda start: None)) == expected
    assert deaths.read_text() == "xxx"


def test_a_model_that_kills_its_workers_ends_the_job(photos):
    make = functools.partial(lambda device: os.kill(os.getpid(), signal.SIGKILL), device="cpu")
    with pytest.raises(weldnn.WeldnnError, match="a worker failed: 2 workers died while loading the model"):
        list(run_on_ray(make, find(["photos"]), None, 1, lambda start: None))


def test_without_ray_the_message_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = run("colours.onnx photos --ray")
    assert done.status == 1 and "pip install 'ray[data]" in done.err


def test_a_pipeline_cannot_stand_for_the_function_that_makes_it():
    classifier = Classifier(models.colour_classifier(), device="cpu")
    with classifier, pytest.raises(weldnn.InputError, match="make must be a function"):
        on_ray(classifier, "photos")


def test_masks_reach_the_rows_and_the_copies(run, photos):
    import ray

    weldnn.load(instances(), device="cpu").save("masks.engine")
    make = functools.partial(Detector, os.path.abspath("masks.engine"), device="cpu")
    try:
        rows = on_ray(make, "photos/more", output="out", workers=1).take_all()
    finally:
        ray.shutdown()
    assert rows[0]["detections"] == run("masks.engine photos/more --json").records[0]["detections"] != []
    assert os.listdir("out") == ["green.JPG"]
