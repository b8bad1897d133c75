"""Whole jobs of `weldnn run` in fp16, from files to a results file, by the wall clock.

photos: ResNet-50 on JPEG files of mixed sizes. cpu: the same with --decoder cpu. loader: PyTorch's DataLoader on them.
videos: YOLOv4-tiny on eight 1080p H.264 videos.

usage: python -m benchmarks.jobs FOLDER PHOTO [CASE ...] [--cfg YOLOV4-TINY.CFG]
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import media
from benchmarks.latency import resnet_as_onnx

IMAGENET = "--fit crop --crop 0.875 --antialias --mean 123.7,116.3,103.5 --std 58.4,57.1,57.4"
VIDEOS = 8


def command(title, folder, expected, *words):
    """The command's own last line leaves out the start-up, and the whole time does not."""
    results, start = folder / "results.jsonl", time.perf_counter()
    shutil.rmtree(f"{results}.partial", ignore_errors=True)
    line = [sys.executable, "-m", "weldnn", "run", *map(str, words), "--precision", "fp16", "--results", results]
    done = subprocess.run(line, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    assert not done.returncode, done.stderr
    with results.open("rb") as file:
        assert sum(1 for _ in file) == expected
    print(f"{title}: {done.stderr.splitlines()[-1]}; {seconds:.1f} s with start-up", flush=True)


def photos_in(given):
    if not (folder := given.folder / "photos" / "all").exists():
        media.write_photos(given.photo, folder, given.photos)
        (given.folder / "resnet50.onnx").write_bytes(resnet_as_onnx((1, 3, 224, 224)).SerializeToString())
    return folder


def photos(given, *options):
    folder = photos_in(given)
    words = given.folder / "resnet50.onnx", folder, *IMAGENET.split(), *options
    command(" ".join(["photos", *options]), given.folder, len(os.listdir(folder)), *words)


def loader(given, batch=64, batches=200):
    """Eager ResNet-50 in fp16 with channels last, and a worker for each core but one."""
    import torch
    import torchvision
    from torchvision import transforms

    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    pictures, workers = torchvision.datasets.ImageFolder(photos_in(given).parent, steps), os.cpu_count() - 1
    source = iter(torch.utils.data.DataLoader(pictures, batch, num_workers=workers, pin_memory=True))
    net, times = torchvision.models.resnet50().cuda().half().eval().to(memory_format=torch.channels_last), []
    with torch.no_grad():
        for count in 4 * workers, batches:  # The first uses up what the workers read during the start-up.
            for _ in range(count):
                x = next(source)[0].cuda(non_blocking=True).half() / 255
                best = net(x.contiguous(memory_format=torch.channels_last)).topk(5)
            best.indices.cpu()
            times.append(time.perf_counter())
    print(f"PyTorch's DataLoader: {batches * batch / (times[1] - times[0]):,.0f} pictures/s", flush=True)


def videos_in(given):
    if not (folder := given.folder / "videos").exists():
        folder.mkdir(parents=True)
        media.write_video(given.photo, folder / "0.mp4", given.frames)
        for index in range(1, VIDEOS):
            shutil.copyfile(folder / "0.mp4", folder / f"{index}.mp4")
    return folder


def videos(given):
    words = given.cfg, videos_in(given), "--weights", "random", "--threshold", given.threshold
    command("videos", given.folder, VIDEOS * given.frames, *words)


CASES = {"photos": photos, "cpu": lambda given: photos(given, "--decoder", "cpu"), "loader": loader, "videos": videos}


def arguments(words=None):
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the inputs are made, and found again: 6 GB")
    parser.add_argument("photo", help="what they are made from")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cfg", default="yolov4-tiny.cfg")
    parser.add_argument("--photos", type=int, default=100_000)
    parser.add_argument("--frames", type=int, default=1800, help="of each video; a multiple of 60")
    parser.add_argument("--threshold", type=float, default=0.75, help="it lets some tens of random boxes pass")
    return parser.parse_args(words)


if __name__ == "__main__":
    given = arguments()
    for name in given.cases:
        CASES[name](given)
