"""How long ResNet-50 takes to calibrate on 500 JPEG files, from an empty cache of kernels.

Seeded weights are insensitive to rounding, so a second run, with the kernels compiled, tries every tensor as if not.

usage: python -m benchmarks.calibrating [--device cuda] [--pictures 500] [--side 224]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.latency import resnet_as_onnx
from weldnn.calibration import choosing
from weldnn.graph.ops.preprocessing import Preprocessing, completed
from weldnn.pictures.calibrating import inputs_of, scales_of
from weldnn.pictures.model import Model


def write_photos(folder, count):
    random = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8))
        coarse.resize((500, int(random.integers(250, 500)))).save(folder / f"{index}.jpg", quality=90)


def calibrate(title, model, folder, device):
    """As `weldnn.vision` does it before it loads the 8-bit network."""
    start, marks = time.perf_counter(), []

    def marked(inputs):
        for batch in inputs:
            yield batch
            marks.append(time.perf_counter() - start)

    inputs = inputs_of(folder, model, completed(Preprocessing(mean=128, std=58)), device)
    scales = scales_of(model, marked(inputs), {"device": device, "precision": "int8"})
    seconds = time.perf_counter() - start
    parts = f"first batch {marks[0]:.1f}, the others {marks[-1] - marks[0]:.1f}, choosing {seconds - marks[-1]:.1f}"
    print(f"{title}: {seconds:.1f} s ({parts}); {len(scales.layers)} products in 8 bits", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.calibrating", description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pictures", type=int, default=500)
    parser.add_argument("--side", type=int, default=224)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as cache:
        os.environ["WELDNN_CACHE_DIR"] = cache
        write_photos(Path(photos), given.pictures)
        model = Model(resnet_as_onnx((1, 3, given.side, given.side)), None, None, None)
        calibrate("empty cache", model, photos, given.device)
        with mock.patch.multiple(choosing, _FINE=0, _SLIGHT=0, _SLIGHT_TOTAL=0, _OUTSTANDING=0):
            calibrate("kernels compiled, every trial", model, photos, given.device)
