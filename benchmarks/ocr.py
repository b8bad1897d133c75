"""RapidOCR, unchanged, on different pages: on onnxruntime's CPU provider, and after `weldnn.onnxruntime.patch()`.

usage: python -m benchmarks.ocr [--pages 50] [--device cuda] [--precision fp32]
"""

import argparse
import contextlib
import time
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import weldnn
from weldnn.net import programs
from weldnn.net.ladder import Ladder
from weldnn.toolchain import build

WORDS = """the of and invoice total amount payable 2024 17.50 number street river garden morning letter between
account delivery Monday window 1,280 kitchen yellow receipt station because report No. 5531 quickly March paper"""


def pages(count):
    """Seeded BGR pages, each of its own size, with 6 to 18 lines of their own lengths."""
    random = np.random.default_rng(0)
    for _ in range(count):
        width, height = random.integers((500, 600), (1100, 1300)).tolist()
        page = Image.new("RGB", (width, height), "white")
        draw, lines = ImageDraw.Draw(page), int(random.integers(6, 19))
        for line in range(lines):
            font = ImageFont.load_default(int(random.integers(16, 27)))
            words = list(random.choice(WORDS.split(), random.integers(1, 11)))
            while font.getlength(" ".join(words)) > width - 60:
                words.pop()
            draw.text((30, 20 + line * (height - 40) // lines), " ".join(words), "black", font)
        yield np.asarray(page)[..., ::-1].copy()


@contextlib.contextmanager
def timing(owner, name):
    """The seconds of each call of this function."""
    seconds, function = [], getattr(owner, name)

    def timed(*arguments, **named):
        start = time.perf_counter()
        try:
            return function(*arguments, **named)
        finally:
            seconds.append(time.perf_counter() - start)

    with mock.patch.object(owner, name, timed):
        yield seconds


def read(pictures):
    """The seconds to start, each page's result, and its milliseconds in all and in planning, plans and compiles."""
    from rapidocr import RapidOCR

    start = time.perf_counter()
    engine, results, rows = RapidOCR(params={"Global.log_level": "error"}), [], []
    start = time.perf_counter() - start
    for picture in pictures:
        with (
            timing(Ladder, "_plan_ahead") as ahead,
            timing(programs.Programs, "_plan") as later,
            timing(programs, "_made") as plans,
            timing(build, "_packed") as compiles,
        ):
            began = time.perf_counter()
            results.append(engine(picture))
            rows.append(((time.perf_counter() - began) * 1e3, sum(ahead + later) * 1e3, len(plans), len(compiles)))
    return start, results, np.array(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=50)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    pictures = list(pages(1 + given.pages))
    their_start, expected, theirs = read(pictures)
    weldnn.onnxruntime.patch(given.device, given.precision)
    our_start, results, ours = read(pictures)
    print("page  size       onnxruntime ms  weldnn ms  planning ms  plans  compiles")
    for index, (picture, (peer, *_), row) in enumerate(zip(pictures, theirs, ours, strict=True)):
        size = f"{picture.shape[1]}x{picture.shape[0]}"
        print(f"{index:4}  {size:9}  {peer:14.0f}  {row[0]:9.0f}  {row[1]:11.0f}  {row[2]:5.0f}  {row[3]:8.0f}")
    for name, start, rows in ("onnxruntime", their_start, theirs), ("weldnn", our_start, ours):
        first, later = rows[0, 0] / 1e3, rows[1:, 0]
        figures = f"median {np.median(later):.0f} ms, worst {later.max():.0f}"
        print(f"{name}: start {start:.1f} s, first page {first:.1f} s, then {figures}")
    _, planning, plans, compiles = ours[1:].sum(0)
    print(f"after the first page: {plans:.0f} plans in {planning:.0f} ms, {compiles:.0f} kernels compiled")
    same = [(a, b) for a, b in zip(results, expected, strict=True) if a.txts == b.txts]
    boxes = max((np.abs(a.boxes - b.boxes).max() for a, b in same), default=np.nan)
    scores = max((np.abs(np.subtract(a.scores, b.scores)).max() for a, b in same), default=np.nan)
    print(f"{len(same)} of {len(results)} pages have the same text; boxes within {boxes:.0f} px, scores {scores:.1e}")


if __name__ == "__main__":
    main()
