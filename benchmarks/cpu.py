"""ResNet-50 on the `cpu` device beside onnxruntime, with the threads that OMP_NUM_THREADS allows.

usage: python -m benchmarks.cpu
"""

import os

import numpy as np
import onnxruntime

import weldnn
from benchmarks.latency import resnet_as_onnx
from benchmarks.ours import median_seconds
from benchmarks.peer import relative_error


def main():
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    model, options = resnet_as_onnx(x.shape).SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
    with weldnn.load(model, device="cpu") as net:
        ours, outputs = median_seconds(lambda: net.run(x), 20), net.run(x).values()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    theirs = median_seconds(lambda: session.run(None, {"x": x}), 20)
    print(
        f"{options.intra_op_num_threads} threads: weldnn {ours * 1e3:.0f} ms, onnxruntime {theirs * 1e3:.0f} ms, "
        f"{ours / theirs:.2f} times as long; error {relative_error(outputs, session.run(None, {'x': x})):.1e}"
    )


if __name__ == "__main__":
    main()
