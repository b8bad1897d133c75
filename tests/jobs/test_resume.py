"""A job that is interrupted and resumed gives the records of an unbroken one."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.formats.onnx.models import parse
from tests.pictures import models
from weldnn.cli import pictures
from weldnn.jobs import results
from weldnn.jobs.journal import Journal

JOB = "colours.onnx photos --results r.jsonl"
JOURNAL = Path("r.jsonl.partial/records.jsonl")

KILLER = """
import contextlib, json, os, signal, sys
import av, pyarrow.json, pyarrow.parquet
from weldnn.cli import main, picture_results

picture_results._SECONDS_BETWEEN_FLUSHES = 0
with contextlib.suppress(SystemExit):  # What it imports and caches, the children then need not.
    main("run colours.onnx photos/red.png photos/blue.tif --device cpu -o warm --results warm.jsonl".split())

def count(frame, event, argument):
    global left
    if not frame.f_code.co_filename.endswith(("jobs/journal.py", "jobs/results.py", "weldnn/files.py")):
        return None
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return count

for line in sys.stdin:
    left, arguments = json.loads(line)
    if not (child := os.fork()):
        sys.settrace(count)
        try:
            main(arguments)
        except SystemExit as stop:
            print(-left, end=" ", flush=True)
            os._exit(stop.code)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
"""Runs each command, and kills it after so many steps of the code that writes files. It prints the steps and status."""


@pytest.fixture
def run(run):
    """With twelve more photos."""
    for index, colour in enumerate(models.noise(12, 3)):
        Image.fromarray(models.plain(colour)).save(f"photos/{index:02}.png")
    return run


def interrupted(run, line, after):
    """Ctrl-C comes after so many records."""
    real = pictures.run

    def stopping(pipeline, files):
        yield from itertools.islice(real(pipeline, files), after)
        raise KeyboardInterrupt

    with mock.patch.object(pictures, "run", stopping):
        done = run(line)
    assert done.status == 130
    return done


def read(path="r.jsonl"):
    if path.endswith(".parquet"):
        return models.without_nulls(pytest.importorskip("pyarrow.parquet").read_table(path).to_pylist())
    return list(map(json.loads, Path(path).read_text().splitlines()))


def unbroken(run, more=""):
    return run(f"colours.onnx photos --json {more}").records


def inputs(done):
    return [record["input"].removeprefix("photos/") for record in done.records]


@pytest.mark.parametrize("name", ["r.jsonl", "r.parquet"])
def test_a_job_that_is_killed_at_random_moments(run, name):
    pytest.importorskip("pyarrow")
    models.write_video("photos/05.mp4", models.noise(9, 3))
    Path("photos/02.jpg").write_text("no picture")
    line, chance = f"run colours.onnx photos --device cpu --batch 1 -o out --results {name} --resume", random.Random(0)
    expected, copies = unbroken(run, "--batch 1 -o out"), sorted(Path("out").rglob("*"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", KILLER], text=True, **pipes) as killer:

        def job(steps=0):
            print(json.dumps([steps, line.split()]), file=killer.stdin, flush=True)
            return list(map(int, killer.stdout.readline().split()))

        def afresh():
            shutil.rmtree("out")
            run(f"colours.onnx photos/red.png --results {name}")
            return read(name)

        def finish():
            assert job()[1] == 1 and read(name) == expected
            assert sorted(Path("out").rglob("*")) == copies and not Path(f"{name}.partial").exists()

        afresh()
        (steps, _), earlier = job(), afresh()
        kills = 0
        while kills < 10:
            kills += job(chance.randrange(1, steps // 2)) == [-signal.SIGKILL]
            assert read(name) in (earlier, expected)
        finish()
        for moment in range(steps - 50, steps, 10):  # While it is being completed.
            afresh()
            assert job(moment) == [-signal.SIGKILL] and read(name) in (earlier, expected)
            finish()


def test_ctrl_c_keeps_earlier_results_and_says_how_to_go_on(run):
    run("colours.onnx photos/red.png --results r.jsonl")
    earlier = read()
    assert "run the same command with --resume" in interrupted(run, JOB, 11).err and read() == earlier
    done = run(f"{JOB} --resume --json --batch 2")
    assert done.status == 0 and inputs(done) == ["11.png", "blue.tif", "red.png", "more/green.JPG"]
    assert "4 pictures, after 11 in the interrupted job, 0 faults" in done.err.splitlines()[-1]
    assert read() == unbroken(run) and not JOURNAL.parent.exists()
    assert "has --results can go on" in interrupted(run, "colours.onnx photos", 1).err
    assert "before the first record" in interrupted(run, JOB, 0).err and not JOURNAL.parent.exists()


@pytest.mark.parametrize("tail", [b"", b"\0" * 99 + b"\n"])
@pytest.mark.parametrize("cut", [1, 2, 50])
def test_half_a_line_is_dropped(run, cut, tail):
    interrupted(run, JOB, 3)
    JOURNAL.write_bytes(JOURNAL.read_bytes()[:-cut] + tail)
    assert inputs(run(f"{JOB} --resume --json"))[0] == "02.png" and read() == unbroken(run)


def test_only_the_video_under_way_runs_again(run):
    for name in "ab":
        models.write_video(f"photos/0{name}.mp4", models.noise(4, 3))
    interrupted(run, JOB, 10 + 4 + 2)
    interrupted(run, f"{JOB} --resume", 0)
    assert inputs(run(f"{JOB} --resume --json"))[:5] == ["0b.mp4"] * 4 + ["10.png"] and read() == unbroken(run)


@pytest.mark.parametrize("pattern", [False, True])
def test_files_may_be_added_removed_and_changed(run, pattern):
    def given():
        return " ".join(sorted(map(str, Path().glob("photos/*.png")))) if pattern else "photos"

    interrupted(run, f"colours.onnx {given()} --results r.jsonl", 9)
    os.remove("photos/01.png")
    for name in "03.png", "05-é\udce9.png":
        shutil.copy("photos/red.png", f"photos/{name}")
    done = run(f"colours.onnx {given()} --results r.jsonl --resume --json")
    assert inputs(done)[:3] == ["03.png", "05-é\\udce9.png", "09.png"] and "records of 1 file now gone" in done.err
    assert read() == run(f"colours.onnx {given()} --json").records


def test_faults_are_tried_again_and_count_for_the_status(run):
    Path("photos/01.png").write_text("no picture")
    Path("out/02.png").mkdir(parents=True)
    interrupted(run, f"{JOB} -o out", 15)
    Path("out/02.png").rmdir()
    os.remove("out/04.png")
    done = run(f"{JOB} -o out --resume --json")
    assert done.status == 1 and inputs(done) == ["01.png", "02.png", "04.png"] and "1 fault," in done.err
    assert read() == unbroken(run, "-o out")


def test_copies_inside_the_input_folder_do_not_become_inputs(run):
    interrupted(run, f"{JOB} -o photos/out", 4)
    assert run(f"{JOB} -o photos/out --resume").status == 0
    shutil.rmtree("photos/out")
    assert read() == unbroken(run, "-o photos/out")


def test_with_nothing_to_resume_the_job_starts_from_the_beginning(run):
    for _ in "never run", "complete":
        done = run(f"{JOB} --resume --json")
        assert done.status == 0 and "no interrupted job" in done.err and read() == done.records == unbroken(run)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("colours.onnx photos --top 2", "go on with --resume, or start again after rm -r r.jsonl.partial"),
        ("colours.onnx photos --resume", "had --top 2"),
        ("colours.onnx photos --top 2 --resume --mean 9", "had no --mean"),
        ("colours.onnx photos --top 2 --resume --labels colours.txt", "had no --labels"),
        ("colours.onnx photos --top 2 --resume -p fp16", "had no --precision"),
        ("colours.onnx photos --top 2 --resume -o out", "had no --output"),
        ("colours.onnx photos/more --top 2 --resume", "had the input photos"),
        ("colours.onnx photos photos/red.png --top 2 --resume", "did not have the input photos/red.png"),
        ("other.onnx photos --top 2 --resume", "had a model with the checksum"),
    ],
)
def test_another_job_is_refused_and_nothing_is_lost(run, line, message):
    Path("other.onnx").write_bytes(Path("colours.onnx").read_bytes().replace(b"mean", b"mien"))
    interrupted(run, f"{JOB} --top 2", 3)
    assert run(f"{line} --results r.jsonl").refused(message)
    assert len(run(f"{JOB} --top 2 --resume --json").records) == 12 and read() == unbroken(run, "--top 2")


def test_weights_in_a_file_of_their_own_are_part_of_the_model(run):
    def save(gain):
        model = parse("g (float[n,3,8,8] x) => (float[n,3] y) { a = GlobalMaxPool(x) b = Flatten(a) y = Mul(b, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(3, gain, np.float32), "w"))
        Path("w.bin").unlink(missing_ok=True)
        onnx.save(model, "colours.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        return Path("colours.onnx").read_bytes()

    first = save(1)
    interrupted(run, JOB, 3)
    assert save(2) == first and run(f"{JOB} --resume").refused("had a model with")


def test_two_jobs_cannot_share_their_results(run):
    with Journal(Path("r.jsonl"), {}, [], False) as journal:
        for more in "", "--resume":
            assert run(f"{JOB} {more}").refused("r.jsonl: another job is writing these results")
        journal.add({"input": "a"})
        journal.finish()
    assert read() == [{"input": "a"}]


@pytest.mark.parametrize(("name", "room"), [("r.jsonl", 1500), ("r.parquet", 4000)])
def test_a_full_disk_loses_nothing(run, name, room):
    """A limit on the size of files stands for it. The Parquet file is larger than these few records' JSON."""
    pytest.importorskip("pyarrow")
    run(f"colours.onnx photos/red.png --results {name}")
    earlier, line = read(name), f"colours.onnx photos --top 1 --results {name}"
    limited = (
        f"import resource, weldnn.cli; resource.setrlimit(resource.RLIMIT_FSIZE, ({room},) * 2); weldnn.cli.main()"
    )
    command = [sys.executable, "-B", "-c", limited, "run", "--device", "cpu", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and f"error: {name}: cannot write the results: " in done.stderr.splitlines()[-1]
    assert "with --resume" in done.stderr and read(name) == earlier
    assert len(run(f"{line} --resume --json").records) < 9 and read(name) == unbroken(run, "--top 1")


def test_results_keep_their_link_and_permissions(run, monkeypatch):
    monkeypatch.setattr(results, "_ROW_GROUP_BYTES", 500)
    pytest.importorskip("pyarrow")
    Path("real").touch(0o600)
    Path("r.parquet").symlink_to("real")
    run("colours.onnx photos --results r.parquet")
    assert Path("r.parquet").is_symlink() and os.stat("real").st_mode & 0o777 == 0o600
    assert read("r.parquet") == unbroken(run)
