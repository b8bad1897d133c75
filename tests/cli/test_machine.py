"""`weldnn doctor` and `weldnn cache`."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

import weldnn
from weldnn.runtime import gpu
from weldnn.toolchain import cache

OK = driver.CUresult.CUDA_SUCCESS


def no_library():
    raise RuntimeError("libcuda.so.1 is missing")


def fake_driver(monkeypatch, **changes):
    """A driver with one GPU, which cannot be opened."""
    calls = {
        "cuDriverGetVersion": lambda: (OK, 12080),
        "cuInit": lambda flags: (OK,),
        "cuGetErrorString": lambda status: (OK, b"a reason"),
        "cuDeviceGetCount": lambda: (OK, 1),
        "cuDeviceGet": lambda index: (OK, index),
        "cuDeviceGetName": lambda length, device: (OK, b"Test GPU\0"),
        "cuDeviceGetAttribute": lambda attribute, device: (OK, 8),
        "cuDeviceTotalMem": lambda device: (OK, 16 * 10**9),
        "cuDevicePrimaryCtxRetain": lambda device: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None),
    }
    monkeypatch.setattr(gpu, "cu", SimpleNamespace(CUresult=driver.CUresult, **calls | changes))
    monkeypatch.setattr(gpu.Gpu, "_opened", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("changes", "cause", "advice"),
    [
        ({"cuDriverGetVersion": no_library}, "no NVIDIA driver", "install NVIDIA's driver"),
        ({"cuDriverGetVersion": lambda: (OK, 11080)}, "CUDA 11.8", "Update NVIDIA's driver"),
        ({"cuInit": lambda _: (driver.CUresult.CUDA_ERROR_NO_DEVICE,)}, "sees no GPU", "--gpus all"),
        ({"cuInit": lambda _: (driver.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)}, "MISMATCH", "reboot"),
        ({"cuDeviceGetAttribute": lambda *_: (OK, 6)}, "compute capability 6.6", "Turing"),
        ({}, "OUT_OF_MEMORY", "another process"),
    ],
)
def test_doctor_has_advice_for_each_cause(command, monkeypatch, changes, cause, advice):
    fake_driver(monkeypatch, **changes)
    done = command("doctor")
    findings, _, verdict = done.out.partition("No GPU is usable")
    assert done.status == 1
    assert cause in findings
    assert "a convolution on cpu is right" in findings
    assert advice in verdict


def test_doctor_says_what_to_install_where_no_assembler_suits(command, stand_in):
    """CUDA 12 does not know compute capability 11.0, and the stand-in is a driver for CUDA 12."""
    stand_in.attributes["COMPUTE_CAPABILITY_MAJOR"] = 11
    done = command("doctor")
    assert done.status == 1 and "No GPU is usable" in done.out
    assert re.search("assembles for sm_110 .*(install Triton 3.8|update the driver to release 580)", done.out)


def test_doctor_notices_hidden_gpus(command, monkeypatch):
    fake_driver(monkeypatch, cuInit=lambda _: (driver.CUresult.CUDA_ERROR_NO_DEVICE,))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Unset CUDA_VISIBLE_DEVICES" in command("doctor").out


@pytest.mark.parametrize(("error", "status", "verdict"), [(0, 0, "ready to run on cuda:0"), (1, 1, "is wrong by 1")])
def test_doctor_judges_a_gpu_by_its_answer(command, monkeypatch, error, status, verdict):
    fake_driver(monkeypatch, cuDevicePrimaryCtxRetain=lambda device: (OK, None))
    conv = weldnn.ops.conv
    monkeypatch.setattr(weldnn.ops, "conv", lambda *arrays, **named: conv(*arrays, **named | {"device": "cpu"}) + error)
    done = command("doctor")
    assert "Test GPU, compute capability 8.8, 16.0 GB" in done.out
    assert done.status == status
    assert verdict in done.out


def test_doctor_passes_a_real_gpu(command, cuda):
    done = command("doctor")
    assert done.status == 0, done.out


def test_doctor_notices_a_cache_that_cannot_be_written(command, monkeypatch):
    fake_driver(monkeypatch)
    monkeypatch.setenv("WELDNN_CACHE_DIR", "x.npy/cache")
    assert "x.npy/cache is not writable" in command("doctor").out


def test_cache_counts_and_clears_only_its_own_files(command, monkeypatch):
    monkeypatch.setenv("WELDNN_CACHE_DIR", "store")
    assert "0 (0 B)" in command("cache --clear").out
    cache.write("kernel", "a", bytes(1968))
    cache.write("kernel", "b", bytes(968))
    cache.write("tuning", "c", bytes(68))
    Path("store/notes.txt").write_text("mine")
    lines = [" ".join(line.split()) for line in command("cache").out.splitlines()]
    assert lines[:3] == ["Folder store", "Kernels 2 (3.0 kB)", "Tuning results 1 (100 B)"]
    assert command("cache --clear").status == 0
    assert [path.name for path in Path("store").iterdir()] == ["notes.txt"]
