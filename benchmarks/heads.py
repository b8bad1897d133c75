"""A 1080p frame in host memory to YOLO11n's boxes, poses and masks in fp16, beside Ultralytics' predictor.

It needs Ultralytics. The weights are seeded so that 100 cells pass the threshold.

usage: python -m benchmarks.heads PHOTO [boxes] [poses] [masks] [--tune] [--keep FOLDER] [--device cpu --runs 1]
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.pictures import COLD_BYTES, milliseconds, seconds_each
from weldnn.pictures.pipeline import runner_of
from weldnn.pictures.runner import TABLE
from weldnn.vision import Detector

MODELS = {"boxes": "yolo11n", "poses": "yolo11n-pose", "masks": "yolo11n-seg"}
SIZE = 640


def export(name, frame, folder):
    from benchmarks import seeded_yolo

    if not (folder / f"{name}.onnx").exists():
        seeded_yolo.torch.set_num_threads(4)
        seeded_yolo.exported(seeded_yolo.seeded(name, frame, SIZE, folder), SIZE, simplify=False)


def theirs(path, frames, device, runs):
    """Its results stay on the GPU, its masks have the input's size, and its input is only 384 rows high."""
    from benchmarks.seeded_yolo import torch, ultralytics

    model, on_gpu = ultralytics.YOLO(path), device != "cpu"

    def predict():
        found = model.predict(next(frames), device=device, quantize=16 if on_gpu else 32, verbose=False)[0]
        if on_gpu:
            torch.cuda.synchronize()
        return found

    count = len(predict())
    assert model.predictor.model.fp16 == on_gpu
    return milliseconds(predict, runs)[0], count


def breakdown(detector, frames, runs):
    runner, times = runner_of(detector), []
    for _ in range(runs):
        frame, marks = next(frames)[..., ::-1], [time.perf_counter()]
        placed = runner.place([frame])
        marks.append(time.perf_counter())
        finish = runner.start(placed)
        marks.append(time.perf_counter())
        finish()
        times.append(np.diff([*marks, time.perf_counter()]))
    steps = np.median(times, 0) * 1e3
    print("  on the host: {:.3f} ms to copy the frame, {:.3f} to start, {:.3f} to wait and read".format(*steps))

    def timed(program, feeds):
        alone = zip(program.plan.launches, program.profile(feeds), strict=True)
        ours = sorted((s, one.label) for one, (names, s) in alone if {"preprocessing", "results"} & set(names))
        print(
            f"  a plan: {program.gpu_seconds(feeds, runs) * 1e3:.3f} ms in {len(program.plan.launches)} launches, with "
            f"{program.output_bytes / 1e6:.2f} MB of results. {len(ours)} outside the network take "
            f"{sum(s for s, _ in ours) * 1e6:.0f} us, each alone; the longest:"
        )
        for seconds, label in ours[:-4:-1]:
            print(f"  {seconds * 1e6:8.1f} us  {label[:80]}")
        return program.run(feeds)

    with runner.net._turns.running:
        runner.net._programs.run({TABLE: placed.table}, timed)


def measure(case, folder, frames, arguments):
    name, runs, start = MODELS[case], arguments.runs, time.perf_counter()
    with Detector(folder / f"{name}.onnx", precision="fp16", device=arguments.device, tune=arguments.tune) as detector:
        found, loading = detector(next(frames)[..., ::-1]), time.perf_counter() - start
        median, slow = milliseconds(lambda: detector(next(frames)[..., ::-1]), runs)
        print(f"{case}: median {median:.3f} ms, 99th percentile {slow:.3f} ms, with {len(found)} detections")
        stream = seconds_each(detector.map(frame[..., ::-1] for frame in frames), runs)
        print(f"  with map: {stream * 1e3:.3f} ms a frame. Loading took {loading:.1f} s", flush=True)
        other, count = theirs(folder / f"{name}.pt", frames, arguments.device, runs // 5 + 1)
        print(f"  Ultralytics: {other:.3f} ms with {count} detections, which is {other / median:.1f} times as long")
        if detector.device != "cpu":
            breakdown(detector, frames, runs // 5 + 1)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.heads", description=__doc__.splitlines()[0])
    parser.add_argument("photo")
    parser.add_argument("cases", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the models, for the next run")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--runs", type=int, default=300)
    arguments = parser.parse_args()
    frame = np.array(Image.open(arguments.photo).convert("RGB").resize((1920, 1080)))[..., ::-1].copy()
    frames = itertools.cycle([frame.copy() for _ in range(COLD_BYTES // frame.nbytes)])
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(exist_ok=True)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            exports = [pool.submit(export, MODELS[case], frame, folder) for case in arguments.cases]
            from benchmarks import seeded_yolo  # noqa: F401  Meanwhile: it takes seconds.

            for one in exports:
                one.result()
        for case in arguments.cases:
            measure(case, folder, frames, arguments)


if __name__ == "__main__":
    main()
