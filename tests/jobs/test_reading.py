"""Files that worker processes read are those that the job's own thread would."""

import os

import pytest

from tests.pictures.models import noise
from tests.pictures.test_decoding import jpeg
from weldnn.jobs import reading
from weldnn.pictures.jpeg import Jpeg, ordinary_jpeg


@pytest.fixture
def soon(monkeypatch):
    for name, value in {"_WHILE_STARTING": 1, "_FILES_AT_ONCE": 2, "_WORKERS": 2, "CORES": 2}.items():
        monkeypatch.setattr(reading, name, value)
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's builds of Python.


@pytest.fixture
def paths(tmp_path):
    for index in range(40):
        data = jpeg(noise(16 + index, 24, 3, seed=index), orientation=1 + index % 8)
        (tmp_path / f"{index}.jpg").write_bytes(data + b"more" * (index % 2))
    return [str(tmp_path / f"{index}.jpg") for index in range(40)]


def test_ordinary_files_come_in_order_and_the_others_as_paths(soon, paths):
    odd = {3: b"", 4: b"no picture", 9: jpeg(noise(16, 16, 3), progressive=True), 10: jpeg(noise(16, 16, 3))[:-9]}
    for index, data in (odd | {15: jpeg(noise(16, 16, 3)) + bytes(25 << 20)}).items():
        with open(paths[index], "wb") as file:
            file.write(data)
    os.remove(paths[20])
    os.remove(paths[21])
    os.mkfifo(paths[21])
    found = list(reading.read_ahead(paths))
    for index, (path, item) in enumerate(zip(paths, found, strict=True)):
        if index in (0, *odd, 15, 20, 21):
            assert item == path
        else:
            with open(path, "rb") as file:
                expected = ordinary_jpeg(file.read(), path)
            assert (item.encoded, *item[1:5]) == (expected.encoded, *expected[1:5])


def test_a_worker_that_dies_loses_no_file(soon, paths, monkeypatch):
    monkeypatch.setattr(reading, "_read_into", divmod)  # It fails there, which ends the worker.
    assert list(reading.read_ahead(paths[:6])) == paths[:6]


def test_closing_ends_the_workers_and_frees_their_memory(soon, paths):
    before, items = set(os.listdir("/proc/self/fd")), reading.read_ahead(paths)
    assert [type(next(items)) for _ in range(3)] == [str, Jpeg, Jpeg]
    items.close()
    assert set(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("decoder", ["auto", "cpu"])
def test_the_records_are_the_same(run, gpu, decoder, paths, request):
    line = f"colours.onnx --json --batch 8 --decoder {decoder}"
    expected = run(line, *paths, device=gpu).records
    request.getfixturevalue("soon")
    assert run(line, *paths, device=gpu).records == expected and len(expected) == len(paths)
