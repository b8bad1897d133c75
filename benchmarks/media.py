"""Photos, frames and videos that all differ, made from one photo."""

import multiprocessing
import shutil
from functools import cache, partial

import numpy as np
from PIL import Image

DISTINCT = 4096


@cache
def _opened(photo):
    return Image.open(photo).convert("RGB")


def frames(photo, size, count):
    """Random parts of the photo, each (1, 3, height, width) from 0 to 1."""
    random, image = np.random.default_rng(0), _opened(photo)
    for _ in range(count):
        corners = (random.uniform(0, 0.3, (2, 2)) + np.array([[0], [0.7]])) * image.size
        pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, tuple(corners.flat)))
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32) / 255


def _write_photo(photo, folder, count, index):
    random = np.random.default_rng(index)
    size, path = (500, int(random.integers(250, 500)))[:: random.choice([1, -1])], folder / f"{index}.jpg"
    _opened(photo).resize(size).save(path, quality=90)
    for other in range(index + DISTINCT, count, DISTINCT):
        shutil.copyfile(path, folder / f"{other}.jpg")


def write_photos(photo, folder, count):
    """Of ImageNet's sizes: 500 by 250 to 499, upright or lying. Those beyond the first 4,096 are copies."""
    folder.mkdir(parents=True)
    with multiprocessing.Pool() as pool:
        pool.map(partial(_write_photo, photo, folder, count), range(min(count, DISTINCT)))


def write_video(photo, path, count, clip=60):
    """1080p H.264 at 8 Mbit/s and 30 frames a second: a pan over the photo, again and again."""
    import av

    pixels, short = np.asarray(_opened(photo).resize((1920 + 4 * clip, 1080))), path.with_suffix(".clip.mp4")
    with av.open(str(short), "w") as container:
        stream = container.add_stream("h264", 30, options={"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = 1920, 1080, 8_000_000
        for index in range(clip):
            picture = np.ascontiguousarray(pixels[:, 4 * index : 4 * index + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    with av.open(str(path), "w") as container:
        for turn in range(count // clip):
            with av.open(str(short)) as source:
                stream = stream if turn else container.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        shift = turn * clip * packet.duration
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        container.mux(packet)
    short.unlink()
