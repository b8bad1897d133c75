"""From a 1080p frame in host memory to YOLOv4's boxes at 608x608 in fp16, with about 500 candidates reaching NMS.

usage: python -m benchmarks.pictures YOLOV4.CFG [--untuned] [--device cpu --runs 1]
"""

import argparse
import time
import warnings

import numpy as np

from weldnn import formats
from weldnn.vision import Detector, Preprocessing

CANDIDATES = 500


def milliseconds(function, runs):
    """The median and the 99th percentile."""
    times = []
    for _ in range(runs + runs // 20):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.percentile(times[-runs:], [50, 99]) * 1e3


def threshold_for(graph, frame, settings):
    """With a threshold of 0 and no suppression, a detector lists the best scores in order."""
    with Detector(graph, threshold=0, overlap=1, **settings) as detector, warnings.catch_warnings(action="ignore"):
        return float(detector(frame).scores[CANDIDATES])


def parts(detector, frame, runs):
    """The GPU's time for each of the two graphs, and their launches that are not the network's own."""
    front, net, pictures = detector._fronts[False], detector._net, {"pictures": frame[None]}
    prepared = front.run(pictures)
    steps = []
    for title, one, feeds in ("preprocessing", front, pictures), ("network, decoding and NMS", net, prepared):
        program = one._program(feeds)
        print(f"{title} on the GPU: {program.gpu_seconds(feeds, runs) * 1e3:.3f} ms")
        for launch, (names, seconds) in zip(program.plan.launches, program.profile(feeds), strict=True):
            if any(name.startswith(("preprocessing", "results", "yolo_")) for name in names) or launch.label == "copy":
                steps.append((seconds, launch.kernel.name, names[-1], launch.label))
    print(f"{len(steps)} launches outside the network take {sum(step[0] for step in steps) * 1e6:.0f} us, each alone:")
    for seconds, kernel, name, label in sorted(steps, reverse=True):
        print(f"{seconds * 1e6:8.1f} us  {kernel:<14} {name:<14} {label[:70]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cfg")
    parser.add_argument("--untuned", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    graph, runs = formats.read(arguments.cfg, "random"), arguments.runs
    # More frames than the host's caches hold, as in a video.
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    frames = iter([frame.copy() for _ in range(32)] * runs)
    settings = {"device": arguments.device, "precision": "fp16", "preprocessing": Preprocessing(size=608)}
    settings["tune"] = not arguments.untuned
    threshold = threshold_for(graph, frame, settings)
    with Detector(graph, threshold=threshold, **settings) as detector:
        found = detector(frame)
        print(f"threshold {threshold:.6g}: {found.candidates} candidates, {len(found)} boxes")
        median, slow = milliseconds(lambda: detector(next(frames)), runs)
        print(f"a 1080p frame to boxes: median {median:.3f} ms, 99th percentile {slow:.3f} ms, of {runs} runs")
        if detector.device.startswith("cuda"):
            small = frame[:64, :64].copy()
            with warnings.catch_warnings(action="ignore"):
                median = milliseconds(lambda: detector(small), runs // 5 + 1)[0]
            print(f"a 64x64 picture, which leaves out the large copy and upload: median {median:.3f} ms")
            parts(detector, frame, runs // 5 + 1)


if __name__ == "__main__":
    main()
