"""GPU arrays of PyTorch, CuPy and JAX go in and out, in order with their streams."""

import gc
import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests.examples.test_manual import MODEL, blocks
from tests.onnx.models import parse
from tests.production.support import SHAPE, assert_mixed, frame, mixer, python
from weldnn import InputError

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

CYCLES = 200_000_000
"""A tenth of a second of a stream's time, in which work that failed to wait for it would run."""
RESULT = 2, 8, 4, 8


class Torch:
    def __init__(self):
        self.torch = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        self.take, self.stream, self.on = torch.from_dlpack, torch.cuda.Stream, torch.cuda.stream
        self.finish = torch.cuda.synchronize

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def permute(self, tensor, order):
        return tensor.permute(order)

    def dawdle(self):
        self.torch.cuda._sleep(CYCLES)


class CuPy:
    SPIN = f"""extern "C" __global__ void spin() {{ long long t = clock64(); while (clock64() - t < {CYCLES}); }}"""

    def __init__(self):
        self.cupy = cupy = pytest.importorskip("cupy")
        self.take, self.put, self.finish = cupy.from_dlpack, cupy.asarray, cupy.cuda.Device().synchronize
        self._spin = cupy.RawKernel(self.SPIN, "spin")

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def get(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr

    def permute(self, array, order):
        return array.transpose(order)

    def dawdle(self):
        self._spin((1,), (1,), ())


class Jax:
    def __init__(self):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or it takes most of the GPU.
        jax = pytest.importorskip("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        self.take, self.put, self.get = jax.numpy.from_dlpack, jax.device_put, np.asarray

    def address(self, array):
        return array.unsafe_buffer_pointer()


@pytest.fixture(params=[Torch, CuPy])
def lib(request, device):
    return request.param()


def fetch(lib, results):
    return {name: lib.get(lib.take(array)) for name, array in results.items()}


@pytest.mark.parametrize("kind", [Torch, CuPy, Jax])
def test_arrays_go_in_and_out_with_no_copy_through_the_host(device, gpu_net, kind, monkeypatch):
    from cuda.bindings import driver

    lib = kind()
    gpu_net.run(frame())
    for name in "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemHostRegister":
        monkeypatch.setattr(driver, name, lambda *arguments, name=name: pytest.fail(f"{name} was called"))
    results = gpu_net.run(lib.put(frame()) + 1)
    assert [lib.address(lib.take(array)) for array in results.values()] == [y._address for y in results.values()]
    assert (results["y"].shape, results["y"].dtype) == (RESULT, np.float32)
    assert_mixed(fetch(lib, results), frame() + 1)
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(results["y"])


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


def test_the_host_and_the_gpu_mix(gpu_net, lib):
    on_gpu, on_host = lib.put(np.zeros(RESULT, np.float32)), np.zeros(RESULT, np.float32)
    results = gpu_net.run(frame(1), out={"y": on_gpu})
    assert_mixed(results | {"y": lib.get(on_gpu)}, frame(1))
    results = gpu_net.run(lib.put(frame(2)), out={"z": on_host})
    assert_mixed({"y": lib.get(lib.take(results["y"])), "z": on_host}, frame(2))


def test_other_types_and_channels_last_are_converted_on_the_gpu(gpu_net, lib):
    last = np.ascontiguousarray(frame().transpose(0, 2, 3, 1))
    for x in lib.put(frame().astype(np.float16)), lib.permute(lib.put(last.astype(np.uint8)), (0, 3, 1, 2)):
        assert_mixed(fetch(lib, gpu_net.run(x)), frame())


@pytest.mark.parametrize("count", [0, 5])
def test_a_batch_for_a_model_of_one_picture_stays_on_the_gpu(device, lib, count):
    x = frame(0, (count, *SHAPE[1:]))
    with weldnn.load(mixer((1, *SHAPE[1:])), device=device) as net:
        results = net.run(lib.put(x))
    assert [array.shape for array in results.values()] == [(count, *RESULT[1:])] * 2
    if count:
        assert_mixed(fetch(lib, results), x)


def test_map_is_finished_with_a_batch_when_it_asks_for_the_next(gpu_net, lib):
    x, frames = lib.put(frame(9)), [lib.put(frame(seed)) for seed in range(8)]

    def batches():
        for source in frames:
            x[...] = source
            yield x

    results = list(gpu_net.map(batches()))
    assert len(results) == len(frames)
    for seed, one in enumerate(results):
        assert_mixed(fetch(lib, one), frame(seed))


def test_one_network_feeds_another(device, gpu_net, lib):
    b = weldnn.Builder()
    with weldnn.load(b.build({"y": b.input("x", SHAPE) + 1}), device=device) as first:
        x, stream = lib.put(frame()), lib.stream()
        results = gpu_net.run(first.run(x, stream=stream)["y"], stream=stream)
    assert_mixed(fetch(lib, results), frame() + 1)


def test_a_size_that_depends_on_values_on_the_gpu(device, lib):
    model = parse("g (float[12] x, int64[2] sizes) => (float[a,b] y) { t = Reshape(x, sizes)  y = Neg(t) }")
    x = frame(0, (12,))
    with weldnn.load(model, device=device) as net:
        for sizes in (3, 4), (6, 2), (3, 4):
            results = net.run({"x": lib.put(x), "sizes": lib.put(np.array(sizes))})
            assert_array_equal(fetch(lib, results)["y"], -x.reshape(sizes), strict=True)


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


def test_pytorchs_own_kinds_of_tensor(device, gpu_net):
    lib = Torch()
    x, pinned = lib.put(frame()), lib.torch.zeros(RESULT).pin_memory()
    assert_mixed(fetch(lib, gpu_net.run(x.contiguous(memory_format=lib.torch.channels_last))), frame())
    with pytest.raises(InputError, match="bfloat16 values on the GPU: convert them to float32"):
        gpu_net.run(x.bfloat16())
    assert_mixed(gpu_net.run(x.cpu().pin_memory()), frame())
    gpu_net.run(x, out={"z": pinned})
    assert_array_equal(pinned.numpy(), gpu_net.run(frame())["z"])
    with pytest.raises(InputError, match="detach"):
        gpu_net.run(x.requires_grad_())


def test_the_manuals_example(device, tmp_path, monkeypatch):
    Torch()
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "model.onnx")
    names = {}
    exec(blocks("docs/production.md", "python")[0], names)
    with names["net"]:
        assert (names["y"].item(), names["best"].item()) == (pytest.approx(6, rel=2**-10), 0)


def test_a_jax_array_is_never_written(device, gpu_net):
    with pytest.raises(InputError, match="JAX array, which may not be changed"):
        gpu_net.run(frame(), out={"y": Jax().put(frame(0, RESULT))})


def test_a_stream_that_is_being_captured_is_refused(device, gpu_net):
    lib = CuPy()
    x, stream = lib.put(frame()), lib.stream()
    gpu_net.run(x)
    stream.begin_capture()
    with pytest.raises(InputError, match="being captured"):
        gpu_net.run(x, stream=stream)
    stream.end_capture()
    assert_mixed(fetch(lib, gpu_net.run(x, stream=stream)), frame())


def test_a_process_may_end_with_results_and_queued_runs(device):
    CuPy()
    script = """
import cupy, weldnn
from tests.production.support import frame, mixer
net = weldnn.load(mixer(), device="cuda")
kept = cupy.from_dlpack(net.run(cupy.asarray(frame()))["y"])
unfinished = net.map([frame()] * 9)
print(next(unfinished)["y"].shape)
"""
    assert python(script) == f"{RESULT}\n"
