"""A bare container, and a cache that is shared, full or left behind by a killed process."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import weldnn
from tests.net.support import doubler, frame, python
from weldnn.toolchain import cache

NO_HOME = """
import pwd
def nobody(uid):
    raise KeyError(uid)
pwd.getpwuid = nobody
"""
COMPILE = """
from tests.harness import Case
from weldnn.toolchain import build
(binary,) = build.build(Case(lambda t: t.x(8) * 2).plan().kernels, 90).values()
print(len(binary.cubin) > 0)
"""
RUN = """
import numpy, weldnn
print((weldnn.ops.conv(numpy.ones((1, 8, 4, 4)), numpy.ones((8, 8, 1, 1)), device="cuda") == 8).all())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_no_compiler_and_no_home(fast_device, tmp_path, monkeypatch):
    """Without a GPU, it goes as far as the cubin."""
    monkeypatch.chdir(tmp_path)
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "WELDNN_CACHE_DIR", "TRITON_CACHE_DIR", "CC", "CUDA_HOME"])
    assert python(NO_HOME + (RUN if fast_device == "cuda" else COMPILE), PATH=tmp_path, **unset) == "True\n"
    assert not list(tmp_path.iterdir())


def test_readers_see_a_whole_entry_or_none_while_others_write_and_clear(folder):
    versions = [bytes([n]) * (50_000 * (n + 1)) for n in range(3)]

    def work(data):
        seen = set()
        for turn in range(100):
            cache.write("kernel", "same", data)
            seen.add(cache.read("kernel", "same"))
            if turn % 10 == 0:
                cache.trim(0)
        return seen

    with ThreadPoolExecutor(3) as pool:
        seen = set().union(*pool.map(work, versions)) - {None}
    assert seen and seen <= set(versions)
    assert [path.name for path in folder.iterdir()] in ([], ["same.kernel"])


def test_the_cache_keeps_within_its_bound_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 64_000)
    monkeypatch.setattr(cache, "_until_trim", 0)
    cache.write("kernel", "used", b"data")
    for number in range(200):
        cache.write("tuning", str(number), bytes(1000))
        os.utime(folder / f"{number}.tuning", (1000 + number,) * 2)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 64_000
        os.utime(folder / "used.kernel", (1, 1))
        assert cache.read("kernel", "used") == b"data"
    assert cache.read("tuning", "199") and not cache.read("tuning", "0")


@pytest.mark.parametrize("kind", ["kernel", "tuning"])
def test_a_kill_while_tuning_and_then_damage_cost_only_time(gpu, folder, kind):
    """The process is killed between writing an entry and giving it its name."""
    script = """
import os, signal, sys, weldnn
from tests.net.support import doubler
replace = os.replace
def die(source, target):
    if str(target).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = die
weldnn.load(doubler(), device="cuda", shapes=[(64, 256)], tune=True)
"""
    python(script, kind, status=-signal.SIGKILL)
    assert list(folder.glob(".*.partial.*"))
    x = frame(0, (64, 256))
    for _ in range(2):
        with weldnn.load(doubler(), device="cuda", shapes=[x.shape], tune=True) as net:
            assert (net.run(x)["y"] == 2 * x).all()
        for path in folder.glob(f"*.{kind}"):
            path.write_bytes(path.read_bytes()[:-1])
