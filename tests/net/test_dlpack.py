"""GPU arrays of PyTorch, CuPy and JAX go in and out, in order with their streams."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests.examples.test_manual import MODEL, blocks
from tests.formats.onnx.models import parse
from tests.net.libraries import CuPy, Jax, Torch, each_of
from tests.net.support import SHAPE, assert_mixed, frame, mixer, python
from tests.stand_in.arrays import pointer_in
from weldnn import InputError

RESULT = 2, 8, 4, 8

each_library = each_of(Torch, CuPy)
on_a_real_gpu = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)


def fetch(lib, results):
    return {name: lib.get(lib.take(array)) for name, array in results.items()}


@each_of(Torch, CuPy, Jax)
def test_arrays_go_in_and_out_with_no_copy_through_the_host(gpu_net, lib, monkeypatch):
    from cuda.bindings import driver

    gpu_net.run(frame())
    for name in "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemHostRegister":
        monkeypatch.setattr(driver, name, lambda *arguments, name=name: pytest.fail(f"{name} was called"))
    results = gpu_net.run(lib.put(frame()) + 1)
    assert [lib.address(lib.take(array)) for array in results.values()] == [y._address for y in results.values()]
    assert (results["y"].shape, results["y"].dtype) == (RESULT, np.float32)
    assert_mixed(fetch(lib, results), frame() + 1)
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(results["y"])


@each_library
def test_results_outlive_later_runs_and_the_network(gpu_net, lib):
    kept = {}
    for seed in range(60):  # Enough for the memory of dropped results to be used again.
        results = gpu_net.run(lib.put(frame(seed)))
        if seed % 10 == 0:
            kept[seed] = {name: lib.take(array) for name, array in results.items()}
    gpu_net.close()
    del results
    gc.collect()
    for seed, arrays in kept.items():
        assert_mixed({name: lib.get(array) for name, array in arrays.items()}, frame(seed))


@pytest.mark.parametrize("how", ["current", "named", "named but not current"])
@each_library
def test_a_run_comes_between_a_slow_writer_and_what_follows(gpu_net, lib, how):
    x, stream = lib.put(frame(9)), lib.stream()
    frames, blank = [lib.put(frame(seed)) for seed in range(3)], lib.put(np.zeros(SHAPE, np.float32))
    for seed, source in enumerate(frames):  # The first turn allocates and compiles, which waits for everything.
        lib.finish()
        with lib.on(stream):
            lib.dawdle()
            x[...] = source
            if how != "named but not current":
                results = gpu_net.run(x, stream=stream if how == "named" else None)
        if how == "named but not current":
            results = gpu_net.run(x, stream=stream)
        with lib.on(stream):
            x[...] = blank
        with lib.on(lib.stream()):  # A stream that only DLPack tells of the run.
            assert_mixed(fetch(lib, results), frame(seed))


@each_library
def test_out_buffers_are_written_in_their_streams_order(gpu_net, lib):
    out = {name: lib.put(np.zeros(RESULT, np.float32)) for name in "yz"}
    stale, frames, stream = lib.put(frame(9, RESULT)), [lib.put(frame(seed)) for seed in range(3)], lib.stream()
    for seed, x in enumerate(frames):
        lib.finish()
        with lib.on(stream):
            lib.dawdle()
            out["y"][...] = stale
            results = gpu_net.run(x, out=out, stream=stream)
            assert all(results[name] is out[name] for name in out)
            assert_mixed({name: lib.get(array) for name, array in out.items()}, frame(seed))


@each_library
def test_a_dropped_result_is_not_reused_while_work_that_reads_it_is_queued(gpu_net, lib):
    frames, stream = [lib.put(frame(seed)) for seed in range(2)], lib.stream()
    copy = lib.put(np.zeros(RESULT, np.float32))
    expected = fetch(lib, gpu_net.run(frames[0]))["y"]
    with lib.on(stream):
        y = lib.take(gpu_net.run(frames[0])["y"])
        lib.dawdle()
        copy[...] = y
    del y
    for _ in range(40):
        gpu_net.run(frames[1])
    with lib.on(stream):
        assert_array_equal(lib.get(copy), expected)


@each_library
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_input_may_be_dropped_while_its_run_is_queued(gpu_net, lib, dtype):
    stream = lib.stream()
    with lib.on(stream):
        lib.dawdle()
    results = [gpu_net.run(lib.put(frame(seed).astype(dtype)), stream=stream) for seed in range(5)]
    for seed, one in enumerate(results):
        assert_mixed(fetch(lib, one), frame(seed))


@each_library
def test_with_a_stream_the_host_does_not_wait(gpu_net, lib, monkeypatch):
    from cuda.bindings import driver

    x, stream, wait = lib.put(frame()), lib.stream(), driver.cuEventSynchronize
    gpu_net.run(x)

    def wait_for_nothing(event):
        assert not driver.cuEventQuery(event)[0], "the host waited"
        return wait(event)

    with monkeypatch.context() as patch, lib.on(stream):
        patch.setattr(driver, "cuEventSynchronize", wait_for_nothing)
        for name in "cuStreamSynchronize", "cuCtxSynchronize":
            patch.setattr(driver, name, lambda *arguments: pytest.fail("the host waited"))
        lib.dawdle()
        results = [gpu_net.run(x, stream=stream) for _ in range(3)]
    for one in results:
        assert_mixed(fetch(lib, one), frame())


@each_library
def test_the_host_and_the_gpu_mix(gpu_net, lib):
    on_gpu, on_host = lib.put(np.zeros(RESULT, np.float32)), np.zeros(RESULT, np.float32)
    results = gpu_net.run(frame(1), out={"y": on_gpu})
    assert_mixed(results | {"y": lib.get(on_gpu)}, frame(1))
    results = gpu_net.run(lib.put(frame(2)), out={"z": on_host})
    assert_mixed({"y": lib.get(lib.take(results["y"])), "z": on_host}, frame(2))


@each_library
def test_other_types_and_channels_last_are_converted_on_the_gpu(gpu_net, lib):
    last = np.ascontiguousarray(frame().transpose(0, 2, 3, 1))
    for x in lib.put(frame().astype(np.float16)), lib.permute(lib.put(last.astype(np.uint8)), (0, 3, 1, 2)):
        assert_mixed(fetch(lib, gpu_net.run(x)), frame())


@pytest.mark.parametrize("count", [0, 5])
@each_library
def test_a_batch_for_a_model_of_one_picture_stays_on_the_gpu(gpu, lib, count):
    x = frame(0, (count, *SHAPE[1:]))
    with weldnn.load(mixer((1, *SHAPE[1:])), device=gpu) as net:
        results = net.run(lib.put(x))
    assert [array.shape for array in results.values()] == [(count, *RESULT[1:])] * 2
    if count:
        assert_mixed(fetch(lib, results), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@each_library
def test_map_is_finished_with_a_batch_when_it_asks_for_the_next(gpu_net, lib, dtype):
    x, frames = lib.put(frame(9).astype(dtype)), [lib.put(frame(seed).astype(dtype)) for seed in range(8)]

    def batches():
        for source in frames:
            x[...] = source
            lib.get(x)  # The write has happened, whatever is still queued elsewhere.
            yield x

    results = list(gpu_net.map(batches()))
    assert len(results) == len(frames)
    for seed, one in enumerate(results):
        assert_mixed(fetch(lib, one), frame(seed))


@each_library
def test_one_network_feeds_another(gpu, gpu_net, lib):
    b = weldnn.Builder()
    with weldnn.load(b.build({"y": b.input("x", SHAPE) + 1}), device=gpu) as first:
        x, stream = lib.put(frame()), lib.stream()
        results = gpu_net.run(first.run(x, stream=stream)["y"], stream=stream)
    assert_mixed(fetch(lib, results), frame() + 1)


@each_library
def test_a_size_that_depends_on_values_on_the_gpu(gpu, lib):
    model = parse("g (float[12] x, int64[2] sizes) => (float[a,b] y) { t = Reshape(x, sizes)  y = Neg(t) }")
    x = frame(0, (12,))
    with weldnn.load(model, device=gpu) as net:
        for sizes in (3, 4), (6, 2), (3, 4):
            results = net.run({"x": lib.put(x), "sizes": lib.put(np.array(sizes))})
            assert_array_equal(fetch(lib, results)["y"], -x.reshape(sizes), strict=True)


@each_library
def test_unsuitable_arrays_are_explained(gpu_net, lib):
    x, wide = lib.put(frame()), lib.put(frame(0, (2, 8, 4, 16)))
    for given, out, message in [
        (wide[:, :4, :, :8], None, "make it contiguous"),
        (x[0], None, "add a batch axis"),
        (lib.put(frame(0, (2, 4, 8, 4))), None, "channels before height"),
        (lib.put(frame().astype(np.float64)), None, "float64 values on the GPU"),
        (x, {"y": wide}, r"out 'y' is float32\[2,8,4,16\]"),
        (x, {"y": lib.permute(lib.put(frame(0, (2, 4, 8, 8))), (0, 3, 1, 2))}, "must be contiguous"),
    ]:
        with pytest.raises(InputError, match=message):
            gpu_net.run(given, out=out)
    with pytest.raises(InputError, match="is on a GPU"):
        weldnn.load(mixer(), device="cpu").run(x)
    assert_mixed(fetch(lib, gpu_net.run(x)), frame())


class Shared:
    """An array's capsules, with words changed in their heads: the versions are word 0, and the flags word 3."""

    def __init__(self, array, words):
        self.array, self.words, self.__dlpack_device__ = array, words, array.__dlpack_device__

    def __dlpack__(self, *, stream, max_version):
        capsule = self.array.__dlpack__(stream=stream, max_version=max_version)
        head = (ctypes.c_uint64 * 4).from_address(pointer_in(capsule, b"dltensor_versioned"))
        for index, word in self.words.items():
            head[index] = word
        return capsule


@each_of(Torch)
@pytest.mark.parametrize("flag", [1, 2], ids=["read-only", "copied"])
def test_what_cannot_be_written_is_an_input_but_no_buffer(gpu_net, lib, flag):
    assert_mixed(fetch(lib, gpu_net.run(Shared(lib.put(frame()), {3: flag}))), frame())
    y = lib.put(frame(9, RESULT))
    with pytest.raises(InputError, match="out 'y' is read-only"):
        gpu_net.run(frame(), out={"y": Shared(y, {3: flag})})
    assert_array_equal(lib.get(y), frame(9, RESULT))


@each_of(Torch)
def test_a_later_major_version_of_dlpack_is_refused(gpu_net, lib):
    with pytest.raises(InputError, match=r"input 'x' cannot be shared through DLPack: it comes in version 2\.0"):
        gpu_net.run(Shared(lib.put(frame()), {0: 2}))


@each_library
def test_a_library_from_before_dlpack_had_versions(gpu_net, lib):
    def old(array):
        return SimpleNamespace(
            __dlpack_device__=array.__dlpack_device__, __dlpack__=lambda stream: array.__dlpack__(stream=stream)
        )

    y = lib.put(frame(9, RESULT))
    results = gpu_net.run(old(lib.put(frame())), out={"y": old(y)})
    assert_mixed({"y": lib.get(y), "z": lib.get(lib.take(results["z"]))}, frame())


@on_a_real_gpu
def test_pytorchs_own_kinds_of_tensor(gpu_net):
    lib = Torch()
    x, pinned = lib.put(frame()), lib.torch.zeros(RESULT).pin_memory()
    assert_mixed(fetch(lib, gpu_net.run(x.contiguous(memory_format=lib.torch.channels_last))), frame())
    assert_mixed(fetch(lib, gpu_net.run(x.bfloat16())), frame())
    assert_mixed(gpu_net.run(x.cpu().pin_memory()), frame())
    gpu_net.run(x, out={"z": pinned})
    assert_array_equal(pinned.numpy(), gpu_net.run(frame())["z"])
    with pytest.raises(InputError, match="detach"):
        gpu_net.run(x.requires_grad_())


@on_a_real_gpu
def test_the_manuals_example(gpu, tmp_path, monkeypatch):
    Torch()
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "model.onnx")
    names = {}
    exec(blocks("docs/production.md", "python")[0], names)
    with names["net"]:
        assert (names["y"].item(), names["best"].item()) == (pytest.approx(6, rel=2**-10), 0)


@on_a_real_gpu
def test_a_jax_array_is_never_written(gpu_net):
    with pytest.raises(InputError, match="JAX array, which may not be changed"):
        gpu_net.run(frame(), out={"y": Jax().put(frame(0, RESULT))})


@on_a_real_gpu
def test_a_stream_that_is_being_captured_is_refused(gpu_net):
    lib = CuPy()
    x, stream = lib.put(frame()), lib.stream()
    gpu_net.run(x)
    stream.begin_capture()
    with pytest.raises(InputError, match="being captured"):
        gpu_net.run(x, stream=stream)
    stream.end_capture()
    assert_mixed(fetch(lib, gpu_net.run(x, stream=stream)), frame())


@on_a_real_gpu
def test_a_process_may_end_with_results_and_queued_runs(gpu):
    CuPy()
    script = """
import cupy, weldnn
from tests.net.support import frame, mixer
net = weldnn.load(mixer(), device="cuda")
kept = cupy.from_dlpack(net.run(cupy.asarray(frame()))["y"])
unfinished = net.map([frame()] * 9)
print(next(unfinished)["y"].shape)
"""
    assert python(script) == f"{RESULT}\n"
