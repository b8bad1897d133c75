"""From uint8 pictures in host memory to results, in fp16.

frame: a 1080p frame to YOLOv4's boxes at 608x608, with about 500 candidates reaching NMS.
batches: ResNet-50's throughput on batches of 64, as a share of what the GPU alone reaches.

usage: python -m benchmarks.pictures [frame] [batches] --cfg YOLOV4.CFG [--untuned] [--device cpu --runs 1]
"""

import argparse
import itertools
import time
import warnings

import numpy as np

import weldnn
from benchmarks.networks import recipe_of
from benchmarks.ours import graph_of
from weldnn import formats
from weldnn.net.measuring import program_for
from weldnn.pictures.pipeline import runner_of
from weldnn.pictures.runner import TABLE
from weldnn.vision import Classifier, Detector, Preprocessing

CANDIDATES = 500
COLD_BYTES = 256 << 20
"""More than the host's caches hold, as in a video."""


def pictures(*shape):
    """The same random pixels for ever, each time from other memory."""
    first = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return itertools.cycle([first.copy() for _ in range(min(64, COLD_BYTES // first.nbytes))])


def milliseconds(function, runs):
    """The median and the 99th percentile."""
    times = []
    for _ in range(runs + runs // 20):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.percentile(times[-runs:], [50, 99]) * 1e3


def threshold_for(graph, picture, settings):
    """With a threshold of 0 and no suppression, a detector lists the best scores in order."""
    with Detector(graph, threshold=0, overlap=1, **settings) as detector, warnings.catch_warnings(action="ignore"):
        return float(detector(picture).scores[CANDIDATES - 1 : CANDIDATES + 1].mean())


def gpu_parts(pipeline, stack, runs):
    """The GPU's time for the plan, and for its launches that are not the network's own."""
    runner = runner_of(pipeline)
    placed, steps = runner.place([stack]), []
    runner.start(placed)()
    program = program_for(runner.net, feeds := {TABLE: placed.table})
    print(f"  on the GPU alone: {program.gpu_seconds(feeds, runs) * 1e3:.3f} ms")
    for launch, (names, seconds) in zip(program.plan.launches, program.profile(feeds), strict=True):
        if any(name.startswith(("preprocessing", "results", "yolo_")) for name in names):
            steps.append((seconds, launch.kernel.name, launch.label))
    print(f"  {len(steps)} launches outside the network take {sum(s[0] for s in steps) * 1e6:.0f} us, each alone:")
    for seconds, kernel, label in sorted(steps, reverse=True)[:6]:
        print(f"  {seconds * 1e6:8.1f} us  {kernel:<14} {label[:70]}")


def host_parts(source, runs):
    """What one core takes to copy the pixels, which several share in a real run."""
    target = next(source).copy()
    median = milliseconds(lambda: np.copyto(target, next(source)), runs)[0]
    print(f"  one core copies these {target.nbytes / 1e6:.1f} MB in {median:.3f} ms")


def frame(cfg, runs, settings):
    graph, frames = formats.read(cfg, "random"), pictures(1080, 1920, 3)
    settings = settings | {"preprocessing": Preprocessing(size=608)}
    threshold = threshold_for(graph, next(frames), settings)
    with Detector(graph, threshold=threshold, **settings) as detector:
        found = detector(next(frames))
        median, slow = milliseconds(lambda: detector(next(frames)), runs)
        print(f"a 1080p frame to YOLOv4's boxes: median {median:.3f} ms, 99th percentile {slow:.3f} ms, {runs} runs")
        print(f"  threshold {threshold:.6g}: {found.candidates} candidates, {len(found)} boxes")
        print(f"  with map: {seconds_each(detector.map(frames), runs) * 1e3:.3f} ms a frame")
        host_parts(frames, runs // 10 + 1)
        if detector.device.startswith("cuda"):
            small = next(frames)[:72, :128].copy()
            with warnings.catch_warnings(action="ignore"):
                median = milliseconds(lambda: detector(small), runs // 5 + 1)[0]
            print(f"  a small picture, which leaves out the large copy and upload: {median:.3f} ms")
            gpu_parts(detector, next(frames)[None], runs // 10 + 1)


def seconds_each(results, runs):
    """In a steady stream."""
    for _ in range(runs // 20 + 1):
        next(results)
    start = time.perf_counter()
    for _ in range(runs):
        next(results)
    return (time.perf_counter() - start) / runs


def batches(size, runs, settings):
    recipe = recipe_of("resnet50", size)
    graph, source, feeds = graph_of(recipe), pictures(size, 224, 224, 3), {"x0": recipe.inputs[0]}
    preprocessing = Preprocessing(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
    with Classifier(graph, preprocessing=preprocessing, batch=size, **settings) as classifier:
        whole = seconds_each(classifier.map(source), runs)
        print(f"ResNet-50 on host uint8 batches of {size}: {size / whole:,.0f} pictures/s, {whole * 1e3:.3f} ms each")
        host_parts(source, runs // 10 + 1)
        if classifier.device.startswith("cuda"):
            with weldnn.load(graph, **settings) as net:
                alone = program_for(net, feeds).gpu_seconds(feeds, runs)
            print(
                f"  the network alone on the GPU: {size / alone:,.0f} pictures/s, so the share is {alone / whole:.1%}"
            )
            print(
                f"  by calls in place of map: {milliseconds(lambda: classifier(next(source)), runs // 5 + 1)[0]:.3f} ms"
            )
            gpu_parts(classifier, next(source), runs // 10 + 1)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pictures", description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["frame", "batches"])
    parser.add_argument("--cfg", help="Darknet's yolov4.cfg")
    parser.add_argument("--untuned", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    if set(arguments.cases) - {"frame", "batches"} or ("frame" in arguments.cases and not arguments.cfg):
        parser.error("the cases are frame, which needs --cfg, and batches")
    settings = {"device": arguments.device, "precision": "fp16", "tune": not arguments.untuned}
    if "frame" in arguments.cases:
        frame(arguments.cfg, arguments.runs, settings)
    if "batches" in arguments.cases:
        batches(arguments.batch, arguments.runs // 2 + 1, settings)


if __name__ == "__main__":
    main()
