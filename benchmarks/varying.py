"""Calls in fp16 whose sizes differ, by the wall clock, on the models that `benchmarks.exports` has written.

usage: python -m benchmarks.varying FOLDER PHOTO [yolo] [faster_rcnn] [mask_rcnn] [crnn]
"""

import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import weldnn
from benchmarks.media import frames
from weldnn.compiler import planner


def timed(function, inputs):
    """Each call's milliseconds, and how many plans they made."""
    times = []
    with mock.patch.object(planner, "lower", wraps=planner.lower) as lower:
        for x in inputs:
            start = time.perf_counter()
            function(x)
            times.append(time.perf_counter() - start)
    return np.array(times) * 1e3, lower.call_count


def report(title, times, plans=None):
    median, slow = np.percentile(times, [50, 99])
    figures = f"median {median:.3f} ms, mean {times.mean():.3f}, 99th percentile {slow:.3f}, worst {times.max():.3f}"
    print(f"{title}: {figures}{'' if plans is None else f'; {plans} plans'}", flush=True)


def on_gpu(photo, size, count):
    return [torch.from_numpy(x).cuda() for x in frames(photo, size, count)]


def yolo(path, photo):
    first, *others = on_gpu(photo, (320, 320), 501)
    with weldnn.load(path, device="cuda", precision="fp16") as net:
        net.run(first)
        report("a detector with its NMS, 500 frames", *timed(net.run, others))
        boxes = [int(torch.from_dlpack(*net.run(x).values()).any(2).sum()) for x in others]
    print(f"  from {min(boxes)} to {max(boxes)} boxes, median {np.median(boxes):.0f}")


def departure(path, inputs):
    """In fp32, the largest difference from onnxruntime in each output. The counts must be equal."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session, worst = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), []
    with weldnn.load(path, device="cuda") as net:
        for x in inputs:
            pairs = list(zip(net.run(x).values(), session.run(None, {"x": x}), strict=True))
            worst.append([np.abs(a - b).max(initial=0) if a.shape == b.shape else np.inf for a, b in pairs])
    return np.max(worst, 0)


@torch.no_grad()
def rcnn(path, photo):
    inputs, module = on_gpu(photo, (480, 640), 120), torch.load(path.with_suffix(".pt"), weights_only=False).cuda()

    def eager(x):
        module(x)
        torch.cuda.synchronize()

    with weldnn.load(path, device="cuda", precision="fp16") as net:
        timed(net.run, inputs[:20])
        report(f"{path.stem}, 100 frames", *timed(net.run, inputs[20:]))
        print(f"  {np.mean([next(iter(net.run(x).values())).shape[0] for x in inputs[20:40]]):.0f} boxes on average")
    for half in True, False:
        with torch.autocast("cuda", enabled=half):
            report(f"  eager PyTorch in {'fp16' if half else 'tf32'}", timed(eager, inputs)[0][20:])


def crnn(path, photo):
    widths = np.random.default_rng(0).permutation(np.arange(64, 565))
    lines = [next(frames(photo, (32, int(width)), 1))[:, :1] for width in widths]
    with weldnn.load(path, device="cuda", precision="fp16") as net:
        net.run(lines.pop())
        report("a CRNN, 500 new widths", *timed(net.run, lines))
        report("  the same again", *timed(net.run, lines))


def agreement(path, photo):
    print(f"  in fp32 {path.stem} departs from onnxruntime by {departure(path, frames(photo, (480, 640), 3))}")


CASES = {"yolo": [yolo], "faster_rcnn": [rcnn, agreement], "mask_rcnn": [rcnn, agreement], "crnn": [crnn]}

if __name__ == "__main__":
    for name in sys.argv[3:] or CASES:
        for case in CASES[name]:
            case(Path(sys.argv[1], f"{name}.onnx"), sys.argv[2])
