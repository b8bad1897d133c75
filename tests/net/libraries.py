"""Libraries of GPU arrays, behind the same few methods."""

import os

import numpy as np
import pytest

from tests.stand_in.arrays import Library as StandIn

CYCLES = 200_000_000
"""A tenth of a second of a stream's time, in which work that failed to wait for it would run."""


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


def each_of(*real):
    """Gives a test `lib`: the stand-in's library on its GPU, and these on a real one."""
    rows = [("stand-in", StandIn), *(("cuda", kind) for kind in real)]
    return pytest.mark.parametrize(("gpu", "lib"), rows, indirect=True)
