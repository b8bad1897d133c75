"""Fixtures that the whole suite shares."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pytest_itemcollected(item):
    """`-k cuda` picks every test that needs a real GPU."""
    if "cuda" in item.fixturenames:
        item.extra_keyword_matches.add("cuda")


@pytest.fixture(scope="session")
def data():
    """The folder of third-party models and photos."""
    folder = Path(os.environ.get("WELDNN_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no folder of third-party models: set WELDNN_TEST_DATA")
    return folder


@pytest.fixture
def stand_in(monkeypatch):
    """A driver in host memory takes the real one's place, and the device "cuda" is its GPU."""
    from tests.stand_in.install import installed

    with installed(monkeypatch) as driver:
        yield driver


def _present(request, name):
    if name == "stand-in":
        request.getfixturevalue("stand_in")
        return "cuda"
    if name == "cuda":
        import weldnn
        from weldnn.runtime.gpu import Gpu

        try:
            Gpu.get(0)
        except weldnn.DeviceError as error:
            pytest.skip(f"no usable GPU: {error}")
    return name


@pytest.fixture(params=["cpu", "interpret", "cuda"])
def device(request):
    """Every device present. For small tensors: the interpreter is slow."""
    return _present(request, request.param)


@pytest.fixture(params=["interpret", "cuda"])
def kernel_device(request):
    """Every device present that runs the kernels."""
    return _present(request, request.param)


@pytest.fixture(params=["cpu", "cuda"])
def fast_device(request):
    """Every device present that can run a whole network in a test's time."""
    return _present(request, request.param)


@pytest.fixture(params=["stand-in", "cuda"])
def gpu(request):
    """The stand-in's GPU, and a real one if present. For small tensors: the stand-in interprets its kernels."""
    return _present(request, request.param)


@pytest.fixture(params=["cpu", "stand-in", "cuda"])
def cpu_or_gpu(request):
    return _present(request, request.param)


@pytest.fixture
def cuda(request):
    return _present(request, "cuda")
