"""`OrtValue` and I/O binding, on the host and with GPU memory."""

import numpy as np
import pytest

from tests.formats.onnx.models import parse
from tests.net.conftest import lib  # noqa: F401
from tests.net.libraries import Torch, each_of
from weldnn import onnxruntime as ours

_, CUDA, CPU = ours.get_all_providers()
MODEL = parse("g (float[n,2] x) => (float[n,2] y, float[n,2] z) { y = Add(x, x)  z = Neg(x) }").SerializeToString()
X = np.float32([[1, 2], [3, 4]])


def on_the_host(ort):
    session, x, y = ort.InferenceSession(MODEL, providers=[CPU]), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    z, first = binding.get_outputs()[0], binding.copy_outputs_to_cpu()
    x += 1
    session.run_with_iobinding(binding)
    facts = z.shape(), z.device_name(), z.data_type(), z.element_type(), z.is_tensor(), z.tensor_size_in_bytes()
    return [array.tolist() for array in (*first, y, z.numpy())], facts


def test_on_the_host_it_is_as_in_onnxruntime():
    assert on_the_host(ours) == on_the_host(pytest.importorskip("onnxruntime"))


@each_of(Torch)
@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_bare_gpu_memory_is_read_after_its_writer(gpu, lib, provider):  # noqa: F811
    session = ours.InferenceSession(MODEL, providers=[provider])
    binding, y = session.io_binding(), lib.put(np.zeros_like(X))
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, lib.address(y))
    binding.bind_output("z", "cpu")
    for turn in range(2):
        x = lib.put(X)
        lib.dawdle()
        x = x + turn
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, lib.address(x))
        session.run_with_iobinding(binding)
        assert (lib.get(y) == 2 * (X + turn)).all() and (binding.copy_outputs_to_cpu()[1] == -X - turn).all()
    binding.bind_output("y", "cuda", 0, np.float32, (1, 2), lib.address(y))
    with pytest.raises(RuntimeError, match=r"out 'y' is float32\[1,2\], but the result is float32\[2,2\]"):
        session.run_with_iobinding(binding)


@each_of(Torch)
def test_values_stay_on_the_gpu(gpu, lib):  # noqa: F811
    session, x = ours.InferenceSession(MODEL, providers=[CUDA]), ours.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    binding, y = session.io_binding(), ours.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda")
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    binding.bind_output("z", "cuda")
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    x.update_inplace(X + 1)
    session.run_with_iobinding(binding)
    z = binding.get_outputs()[1]
    assert (y.numpy() == 2 * X + 2).all() and (lib.get(lib.take(z)) == -X - 1).all()
    assert z.device_name() == "cuda" and z.data_ptr() == lib.address(lib.take(z))
    assert (session.run(["z"], {"x": ours.OrtValue.from_dlpack(lib.put(X))})[0] == -X).all()
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", X[:1])
    binding.bind_output("z", "cuda")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[-1, -2]]
