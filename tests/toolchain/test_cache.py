"""The cache on disk: whatever is wrong with it costs only time."""

import contextlib
import os
from dataclasses import replace

import pytest

from tests.harness import Case
from weldnn.kernels.common import intrinsics, scalar
from weldnn.plan.kernel import Binary
from weldnn.toolchain import build, cache, triton_internals


def kernel_of(function):
    (kernel,) = Case(lambda t: t.map(function, t.x(8))).plan().kernels
    return kernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The kernels compiled so far."""
    seen, real = [], triton_internals.compile_kernel
    monkeypatch.setattr(triton_internals, "compile_kernel", lambda k, *rest: seen.append(k) or real(k, *rest))
    return seen


def test_a_kernel_is_compiled_once(compiles):
    kernel = kernel_of("abs")
    first = build.build([kernel, kernel], 80)
    assert isinstance(first[kernel], Binary)
    assert build.build([kernel], 80) == first
    assert compiles == [kernel]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_made_again(folder, compiles, damage):
    kernel = kernel_of("abs")
    first = build.build([kernel], 80)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build.build([kernel], 80) == build.build([kernel], 80) == first
    assert len(compiles) == 2


@contextlib.contextmanager
def bound_by_permissions():
    """Root may write anywhere, so meanwhile it acts as the user `nobody`."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_folder_is_read_and_costs_only_time(folder, compiles, monkeypatch):
    old, new = kernel_of("abs"), kernel_of("neg")
    first = build.build([old], 80)
    (entry,) = folder.iterdir()
    entry.chmod(0o444)
    folder.chmod(0o555)
    monkeypatch.chdir(folder)  # The folders above it are their owner's alone.
    monkeypatch.setenv("WELDNN_CACHE_DIR", ".")
    for name in "read", "write", "trim":  # The compiler's own files may be out of another user's reach.
        monkeypatch.setattr(cache, name, bound_by_permissions()(getattr(cache, name)))
    with bound_by_permissions(), pytest.raises(PermissionError):
        open("probe", "x").close()

    built = build.build([old, new], 80)
    assert built[old] == first[old] and isinstance(built[new], Binary)
    assert compiles == [old, new]
    assert cache.trim(0) == 0
    assert list(folder.iterdir()) == [entry]


def test_a_file_in_the_folders_place_costs_only_time(folder):
    folder.touch()
    assert isinstance(build.build([kernel_of("abs")], 80)[kernel_of("abs")], Binary)
    assert cache.trim(0) == 0


def test_worker_processes_compile_and_report_failures(monkeypatch, compiles):
    monkeypatch.setenv("WELDNN_JOBS", "2")
    monkeypatch.setattr(build, "_FOR_THREADS", 1)
    good = kernel_of("abs")
    bad = replace(good, source=good.source.replace("tl.abs(", "missing("))
    built = build.build([good, bad], 80)
    assert built[good].cubin.startswith(b"\x7fELF") and "missing" in built[bad]
    assert not compiles


def test_the_key_follows_the_kernel_and_the_gpu():
    kernel = kernel_of("tanh")
    others = kernel, kernel_of("exp"), replace(kernel, warps=8), replace(kernel, stages=7)
    assert len({triton_internals.kernel_key(other, arch) for other in others for arch in (80, 90)}) == 8
    assert triton_internals.kernel_key(kernel_of("tanh"), 80) == triton_internals.kernel_key(kernel, 80)


@pytest.mark.parametrize(
    "edited", [scalar.tanh, intrinsics.quick_exp, intrinsics.wait, intrinsics.narrow], ids=lambda f: f.__name__
)
def test_the_key_follows_the_source_of_what_a_kernel_calls(monkeypatch, edited):
    kernel = kernel_of("tanh")
    before = triton_internals.kernel_key(kernel, 90)
    monkeypatch.setattr(triton_internals, "_code_digest", triton_internals._code_digest.__wrapped__)
    monkeypatch.setattr(edited, "_src", edited.src + "    pass\n")
    assert triton_internals.kernel_key(kernel, 90) != before


def test_trimming_removes_the_oldest_entries_and_nothing_else(folder):
    for age, key in enumerate("abc"):
        cache.write("kernel", key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (1000 - age, 1000 - age))
    (folder / "notes.txt").write_bytes(bytes(9999))
    assert cache.trim(1500) > 2000
    assert sorted(path.name for path in folder.iterdir()) == ["a.kernel", "notes.txt"]
