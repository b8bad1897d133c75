"""What a caller waits for besides the GPU's work: the first answer, the host's share of a call, and new sizes.

usage: python -m benchmarks.latency [first] [engine] [call] [sizes] [dnn=YOLOV4.CFG]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
from cuda.bindings import driver as cu

import weldnn
from benchmarks.networks import recipe_of
from benchmarks.ours import graph_of, median_seconds
from weldnn import dnn
from weldnn.net.measuring import program_for
from weldnn.runtime.gpu import Gpu, check

FIRST_ANSWER = """
import sys, numpy, weldnn
net = weldnn.load(sys.argv[1], device="cuda", precision="fp16", tune=sys.argv[2] == "True")
net.run(numpy.ones((1, 3, 224, 224), "float32"))
print(flush=True)
"""
FROM_ENGINE = """
import sys, time, zlib
sys.modules["triton"] = None
times = [time.perf_counter()]
import numpy, weldnn
times.append(time.perf_counter())
net = weldnn.load(sys.argv[1], device="cuda")
times.append(time.perf_counter())
(y,) = net.run(numpy.ones((1, 3, 224, 224), "float32")).values()
times.append(time.perf_counter())
print(zlib.crc32(y.tobytes()), *numpy.diff(times), flush=True)
"""
DRIVER_ALONE = """
from cuda.bindings import driver
driver.cuInit(0)
print(driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[0].name, flush=True)
"""


def resnet_as_onnx(shape):
    from onnx import TensorProto, helper, numpy_helper

    recipe, nodes, weights = recipe_of("resnet50", 1), [], []

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(array):
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    operations = {
        "conv": lambda *inputs, stride, padding, groups: node("Conv", *inputs, strides=stride, pads=padding * 2),
        "max_pool": lambda x, size, stride, padding: node(
            "MaxPool", x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[padding] * 4
        ),
        "relu": lambda x: node("Relu", x),
        "add": lambda x, y: node("Add", x, y),
        "mean": lambda x: node("GlobalAveragePool", x),
        "linear": lambda x, *rest: node("Gemm", node("Flatten", x), *rest, transB=1),
    }
    (y,) = recipe.run(operations, ["x"], [list(map(constant, layer.weights)) for layer in recipe.layers])
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, s)] for name, s in (("x", shape), (y, (1, 1000)))]
    graph = helper.make_graph(nodes, "resnet50", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def first():
    """From starting Python to ResNet-50's first result."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "resnet50.onnx")
        model.write_bytes(resnet_as_onnx((1, 3, 224, 224)).SerializeToString())
        # As after `pip install`, Python's own bytecode is compiled already.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        subprocess.run([sys.executable, "-c", FIRST_ANSWER, model, "False"], check=True)
        for tune in False, True:
            for cache in "an empty", "a full":
                environment = os.environ | {"WELDNN_CACHE_DIR": f"{folder}/cache-{tune}"}
                command, start = [sys.executable, "-c", FIRST_ANSWER, model, str(tune)], time.perf_counter()
                with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
                    assert process.stdout.readline()
                    seconds = time.perf_counter() - start
                print(f"first answer, tune={tune}, from {cache} cache: {seconds:.2f} s", flush=True)


def engine():
    """From starting Python to the first result of ResNet-50's tuned engine."""
    x = np.ones((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet50.weldnn")
        with weldnn.load(resnet_as_onnx(x.shape), device="cuda", precision="fp16", tune=True) as net:
            net.save(path)
            (expected,) = net.run(x).values()
        # As after `pip install`, Python's own bytecode is compiled already: the first turn does that.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": f"{folder}/bytecode", "WELDNN_CACHE_DIR": f"{folder}/empty"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def turn(script):
            command, start = [sys.executable, "-c", script, path], time.perf_counter()
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
                line = process.stdout.readline()
                return time.perf_counter() - start, line.split()

        times = []
        for _ in range(6):
            seconds, (checksum, *parts) = turn(FROM_ENGINE)
            assert int(checksum) == zlib.crc32(expected.tobytes()), "the engine gave other bits"
            times.append([seconds, *map(float, parts), turn(DRIVER_ALONE)[0]])
        size = path.stat().st_size / 1e6
    whole, imports, load, run, driver = np.median(times[1:], axis=0)
    print(
        f"first answer from an engine of {size:.0f} MB: median {whole:.2f} s, worst {max(times[1:])[0]:.2f} s "
        f"(imports {imports:.2f}, load {load:.2f}, run {run:.3f}); Python opening the GPU and no more: {driver:.2f} s"
    )


def call():
    """`Net.run` against the bare driver calls that it cannot do without."""
    recipe = recipe_of("resnet50", 1)
    with weldnn.load(graph_of(recipe), device="cuda", precision="fp16") as net:
        (x,), program = recipe.inputs, program_for(net, {"x0": recipe.inputs[0]})
        whole = median_seconds(lambda: net.run(x), 2000)
        stream, staging = program.stream.handle, program.workspace.staging(x.nbytes)
        staged = np.ndarray(x.shape, x.dtype, staging.bytes)
        inlet, outlet = map(program.address_of, (*program.plan.inputs, *program.plan.outputs))

        def bare():
            staged[...] = x
            cu.cuMemcpyHtoDAsync(inlet, staging.address, x.nbytes, stream)
            program.launch(stream)
            cu.cuMemcpyDtoHAsync(staging.address, outlet, program.output_bytes, stream)
            cu.cuStreamSynchronize(stream)

        with Gpu.get(0):
            least = median_seconds(bare, 2000)
    print(f"a call: {whole * 1e6:.0f} us, of which {least * 1e6:.0f} are one copy, the transfers and the GPU's work")


def tensor():
    """Calls with a PyTorch tensor on tuned MobileNetV2, against its time on the GPU."""
    import torch

    recipe, stream, runs = recipe_of("mobilenet_v2", 1), torch.cuda.Stream(), 3000
    with weldnn.load(graph_of(recipe), device="cuda", precision="fp16", tune=True) as net:
        feeds, x = {"x0": recipe.inputs[0]}, torch.from_numpy(recipe.inputs[0]).cuda()
        alone, y = program_for(net, feeds).gpu_seconds(feeds, 500), torch.from_dlpack(net.run(x)["y0"])
        whole = median_seconds(lambda: net.run(x), runs)

        def queued():
            with torch.cuda.stream(stream):
                for _ in range(runs // 3):
                    net.run(x, out=y, stream=stream)
            stream.synchronize()

        each = median_seconds(queued, 3) / (runs // 3)
    print(f"on the GPU alone: {alone * 1e6:.0f} us; a call with a tensor: {whole * 1e6:.0f} us")
    print(f"queued with out= and stream=: {each * 1e6:.0f} us each, {alone / each:.0%} of the GPU's rate")


def sizes():
    """Untuned ResNet-50 on 200 random new sizes, from an empty cache."""

    def memory():
        with Gpu.get(0):
            check(found := cu.cuMemGetInfo())
        return (found[2] - found[1]) >> 20, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    random, times = np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, WELDNN_CACHE_DIR=folder),
        weldnn.load(resnet_as_onnx((1, 3, "h", "w")), device="cuda", precision="fp16") as net,
    ):
        for index, size in enumerate([(224, 224), *random.integers(128, 640, (200, 2))]):
            x, start = np.ones((1, 3, *size), np.float32), time.perf_counter()
            net.run(x)
            times.append(time.perf_counter() - start)
            if index in (100, 200):
                print("after {} sizes: {} MB on the GPU, {} MB on the host".format(index, *memory()))
    median, slow, worst = np.percentile(times[1:], [50, 95, 100])
    print(f"a new size: median {median * 1e3:.1f} ms, 95th percentile {slow * 1e3:.0f} ms, worst {worst:.1f} s")


def script(cfg):
    """A `cv2.dnn` script's `setInput` and `forward` in fp16, from host array to host arrays."""
    net = dnn.readNetFromDarknet(cfg, "random")
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA_FP16)
    blob, names = np.random.default_rng(0).random((1, 3, 608, 608), np.float32), net.getUnconnectedOutLayersNames()

    def forward():
        net.setInput(blob)
        return net.forward(names)

    print(f"setInput and forward at 608: {median_seconds(forward, 200) * 1e3:.2f} ms, {[y.shape for y in forward()]}")


if __name__ == "__main__":
    for argument in sys.argv[1:] or ["first", "engine", "call", "tensor", "sizes"]:
        name, *values = argument.split("=", 1)
        {"first": first, "engine": engine, "call": call, "tensor": tensor, "sizes": sizes, "dnn": script}[name](*values)
