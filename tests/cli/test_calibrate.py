"""`--calibrate`, in each command that has it."""

import pickle

import numpy as np
import pytest
from PIL import Image

import weldnn
from tests.calibration.models import classifier, error, normal
from tests.jobs.test_resume import interrupted
from weldnn.jobs.run import run
from weldnn.vision import Classifier, Preprocessing


@pytest.fixture
def photos(command, tmp_path):
    """With the model as m.weldnn, and arrays for it in a folder."""
    weldnn.load(classifier(), device="cpu").save("m.weldnn")
    for name in "photos/sub", "arrays":
        (tmp_path / name).mkdir(parents=True)
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 64 * index + 64, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/sub/{index}.png")
        np.save(f"arrays/{index}.npy", normal(2, 3, 8, 8, seed=index))
    (tmp_path / "photos/labels.txt").write_text("not a photo")
    return sorted(tmp_path.glob("photos/sub/*"))


def scores(done):
    return [[one["score"] for one in record["classes"]] for record in done.records]


def test_run_build_and_vision_find_the_same_scales(command, photos):
    options = "-d cpu --mean 100 --std 50"
    direct = command(f"run m.weldnn photos --json -p int8 --calibrate photos {options}")
    assert direct.status == 0 and "calibrating on 4 files" in direct.err
    built = command(f"build m.weldnn -o q.weldnn -p int8 --calibrate photos {options}")
    assert built.status == 0 and "assuming --fit stretch --rgb" in built.err
    assert scores(command(f"run q.weldnn photos --json {options}")) == scores(direct)
    assert scores(command(f"run m.weldnn photos --json {options}")) != scores(direct)
    settings = {"device": "cpu", "precision": "int8", "preprocessing": Preprocessing(mean=100, std=50)}
    with Classifier("m.weldnn", calibration="photos", **settings) as own:
        np.testing.assert_allclose([one.scores for one in own(photos)], scores(direct), atol=1e-4)


def test_ray_workers_get_the_scales_that_were_found_once(command, photos, monkeypatch):
    def in_one_worker(make, files, *_):
        with pickle.loads(pickle.dumps(make))() as pipeline:
            yield from run(pipeline, files)

    monkeypatch.setattr("weldnn.cli.pictures.run_on_ray", in_one_worker)
    line = "run m.weldnn photos --json -d cpu -p int8 --calibrate photos"
    shared = command(f"{line} --ray")
    assert shared.records == command(line).records and shared.err.count("calibrating on") == 1


def test_a_job_does_not_resume_with_other_calibration_photos(command, photos):
    line = "m.weldnn photos -p int8 --results all.jsonl --calibrate"
    interrupted(lambda words, *more: command(f"run -d cpu {words}", *more), f"{line} photos", 2)
    done = command(f"run -d cpu {line} photos/sub/0.png --resume")
    assert done.status == 1 and "--calibrate with the checksum" in done.err
    assert command(f"run -d cpu {line} photos --resume").status == 0


def test_arrays_calibrate(command, photos):
    assert command("run m.weldnn arrays/0.npy -o y.npy -d cpu -p fp8 --calibrate arrays").status == 0
    inputs = [np.load(f"arrays/{index}.npy") for index in range(4)]
    net = weldnn.load("m.weldnn", device="cpu", precision="fp8", calibration=inputs)
    assert error(np.load("y.npy"), net.run(inputs[0])["y"]) == 0


def test_inspect_says_which_layers_stay_in_floats_and_why(command, photos):
    command("build m.weldnn -o q.weldnn -d cpu -p int8 --calibrate arrays")
    (report,) = command("inspect q.weldnn --json --keep-fp32 last").records
    assert (report["precision"], report["products_in_8_bits"]) == ("int8", 5)
    assert {one["layers"][0]: one["reason"] for one in report["products_in_floats"]} == {
        "stem": "it gains no time on 3 channels",
        "depthwise": "depthwise, so its weights stay in floats",
        "last": "kept in fp32",
        "dense": "it is too small to gain time",
    }
    shown = command("inspect m.weldnn -p int8 --calibrate arrays").out
    assert "Not in int8" in shown and "6 of 9 products" in shown


def test_bench_check_and_eval_take_it(command, photos):
    command("build m.weldnn -o q.weldnn -d cpu -p int8 --calibrate arrays")
    for model in "q.weldnn", "m.weldnn -p int8 --calibrate photos":
        assert command(f"bench {model} -d cpu --runs 1 --json").records[0]["precision"] == "int8"
    (report,) = command("check m.weldnn arrays/0.npy -d cpu -p int8 --calibrate arrays --json").records
    assert report["agrees"] and 1e-4 < report["outputs"]["y"]["error"] < 0.05
    rows = command("eval m.weldnn photos/sub -d cpu -p int8,fp8 --calibrate photos --json").records
    assert [row["precision"] for row in rows] == ["fp32", "int8", "fp8"]


def test_check_names_the_first_layer_that_is_clipped(command, photos):
    np.save("loud.npy", 10 * normal(1, 3, 8, 8))
    (report,) = command("check m.weldnn loud.npy -d cpu -p int8 --calibrate arrays --json").records
    assert not report["agrees"] and report["departure"]["layers"] == ["reduce"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.weldnn photos -p int8", "give --calibrate FOLDER"),
        ("build m.weldnn -o q.weldnn -p fp8", "give --calibrate FOLDER"),
        ("eval m.weldnn photos/sub -p int8", "give --calibrate FOLDER"),
        ("run m.weldnn photos --calibrate photos", "--calibrate is for precision int8 or fp8, not fp32"),
        ("bench m.weldnn -p int8 --calibrate nowhere", "--calibrate nowhere: there is no such folder"),
        ("bench m.weldnn -p int8 --calibrate x.npy", "x.npy: input x: float32[n,3,h,w] cannot take shape (1, 2, 4, 4)"),
        ("check m.weldnn --mean 3", "--mean is for the photos of --calibrate"),
        ("check m.weldnn -p int8 --calibrate photos/labels.txt", "calibration: photos/labels.txt"),
    ],
)
def test_errors(command, photos, line, message):
    done = command(f"{line} -d cpu")
    assert done.status == 1 and message in done.err.splitlines()[-1]


def test_a_broken_photo_is_left_out_with_a_warning(command, photos):
    photos[1].write_bytes(b"broken")
    done = command("bench m.weldnn -d cpu --runs 1 -p int8 --calibrate photos")
    assert done.status == 0 and "calibration leaves out 1 of 4 pictures; the first: photos/sub/1.png" in done.err
