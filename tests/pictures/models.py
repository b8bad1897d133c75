"""Small models whose results are known, and what a plain NumPy script makes of their outputs."""

import numpy as np
import pytest

from weldnn import Builder

SIZE = 64, 128
CLASSES = 3
CELLS = np.array([(x, y, s) for s in (8, 16, 32) for y in range(SIZE[0] // s) for x in range(SIZE[1] // s)])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def plain(colour, height=24, width=40):
    return np.full((height, width, 3), colour, np.uint8)


def colour_classifier(batch=None, size=(8, 8), softmax=False):
    """Its three logits are the means of the input's channels."""
    b = Builder()
    y = b.flatten(b.global_pool(b.input("image", (batch, 3, *size))))
    return b.build({"y": b.softmax(y) if softmax else y})


def identity(shape=(None, 3, 16, 24), dtype=np.float32):
    """As a segmenter, it gives each pixel's brightest channel."""
    b = Builder()
    return b.build({"y": b.cast(b.input("image", shape, dtype), np.float32) * 1})


def scene(rows):
    """Crowded boxes, as centres and sizes in the input's pixels, with their objectness and class scores."""
    random = np.random.default_rng(1)
    centres, sizes = random.uniform(0.1, 0.9, (rows, 2)) * SIZE[::-1], random.uniform(15, 45, (rows, 2))
    return centres, sizes, random.uniform(0.2, 1, (rows, 1)), random.uniform(0, 1, (rows, CLASSES)) ** 2


def rows_of(layout):
    return len(CELLS) * (3 if layout == "yolov5" else 1)


def detector(layout):
    """Gives `scene` in this layout, with each score multiplied by the centre pixel's first channel."""
    centres, sizes, objectness, scores = scene(rows_of(layout))
    b = Builder()
    image = b.input("image", (None, 3, *SIZE))
    light = b.reshape(b.slice(b.slice(b.slice(image, 1, 0, 1), 2, 32, 33), 3, 64, 65), (-1, 1, 1))

    def lit(fixed, *scaled):
        return light * np.hstack([fixed * 0, *scaled]) + np.hstack([fixed, *(x * 0 for x in scaled)])

    if layout == "ssd":
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]) / (SIZE[::-1] * 2)
        return b.build({"scores": lit(objectness * 0 + 1, scores * objectness), "boxes": lit(corners)})
    if layout == "yolov8":
        return b.build({"y": b.transpose(lit(np.hstack([centres, sizes]), scores * objectness), (0, 2, 1))})
    if layout == "darknet":
        fractions = np.hstack([centres, sizes]) / (SIZE[::-1] * 2)
        return b.build({"y": lit(np.hstack([fractions, objectness]), scores * objectness)})
    if layout == "yolox":
        centres, sizes = centres / CELLS[:, 2:] - CELLS[:, :2], np.log(sizes / CELLS[:, 2:])
    return b.build({"y": lit(np.hstack([centres, sizes, objectness]), scores)})


def overlap(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def expected_boxes(layout, light, threshold=0.25, most=None):
    """The corners in the input's pixels, the scores and the classes after NMS, and the number of candidates."""
    centres, sizes, objectness, scores = scene(rows_of(layout))
    corners, scores = np.hstack([centres - sizes / 2, centres + sizes / 2]), scores * objectness * light
    best, classes = scores.max(1), scores.argmax(1)
    candidates, kept = [i for i in np.argsort(-best) if best[i] > threshold], []
    for i in candidates[:most]:
        if all(classes[i] != classes[j] or overlap(corners[i], corners[j]) <= 0.45 for j in kept):
            kept.append(i)
    return corners[kept], best[kept], classes[kept], len(candidates)


def without_nulls(rows):
    return [{key: value for key, value in row.items() if value is not None} for row in rows]


def write_video(path, colours, size=(48, 64), times=None, codec="h264", rotation=0, **options):
    """Plain frames with noise in the top rows, so that each takes some room in the file."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *size, "yuv444p" if size[0] % 2 else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, colour in enumerate(colours):
            picture = plain(colour, *size)
            picture[:8] = noise(8, size[1], 3, seed=index)
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def giving(size, metadata=None, tail=None, **arrays):
    """Gives these arrays whatever it sees. `tail` makes its outputs from the builder and those."""
    b = Builder()
    zero = b.reduce(b.input("images", (1, 3, *np.resize(size, 2))), "mean", keepdims=False) * 0
    outputs = {
        name: b.cast(zero + np.float32(x), np.int64 if np.asarray(x).dtype.kind == "i" else np.float32)
        for name, x in arrays.items()
    }
    return b.build(
        tail(b, **outputs) if tail else outputs, {key: str(value) for key, value in (metadata or {}).items()}
    )
