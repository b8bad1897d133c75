"""The benchmark's networks and memory-bound operators. YOLOv4 stops at its raw heads, and YOLO11 before its NMS."""

import numpy as np

from benchmarks.recipe import Recipe


def resnet50(r, x):
    x = r.max_pool(r.conv(x, 64, 7, 2, then="relu"), 3, 2)
    for width, count, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(count):
            step = stride if block == 0 else 1
            y = r.conv(r.conv(r.conv(x, width, 1, then="relu"), width, 3, step, then="relu"), 4 * width, 1)
            x = r.layer("relu", r.layer("add", y, r.conv(x, 4 * width, 1, step) if block == 0 else x))
    return [r.classify(x, 1000)]


def resnet50_uint8(r, x):
    """From pictures as a decoder gives them."""
    mean, deviation = np.float32([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]]).reshape(2, 3, 1, 1)
    return resnet50(r, r.layer("normalize", x, channels=3, weights=(mean, deviation)))


def densenet121(r, x):
    def activated(parts):
        return r.layer("relu", r.batch_norm(r.concat(*parts)))

    parts = [r.max_pool(r.conv(x, 64, 7, 2, then="relu"), 3, 2)]
    for block, count in enumerate((6, 12, 24, 16)):
        if block:
            x = activated(parts)
            parts = [r.layer("average_pool", r.conv(x, x.channels // 2, 1, bias=False))]
        for _ in range(count):
            parts.append(r.conv(r.conv(activated(parts), 128, 1, then="relu"), 32, 3, bias=False))
    return [r.classify(activated(parts), 1000)]


def r3d18(r, x):
    x = r.conv(x, 64, (3, 7, 7), (1, 2, 2), then="relu")
    for width, stride in (64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1):
        y = r.conv(r.conv(x, width, 3, stride, then="relu"), width, 3)
        x = r.layer("relu", r.layer("add", y, r.conv(x, width, 1, stride) if stride > 1 else x))
    return [r.classify(x, 400)]


def _inverted_residuals(r, x, stages, activation, squeeze):
    x = r.conv(x, 32, 3, 2, then=activation)
    for expansion, size, width, count, stride in stages:
        for block in range(count):
            step, wide = stride if block == 0 else 1, x.channels * expansion
            y = r.conv(x, wide, 1, then=activation) if expansion > 1 else x
            y = r.conv(y, wide, size, step, groups=wide, then=activation)
            if squeeze:
                gate = r.conv(r.conv(r.layer("mean", y), x.channels // 4, 1, then=activation), wide, 1, then="sigmoid")
                y = r.layer("mul", y, gate)
            y = r.conv(y, width, 1)
            x = r.layer("add", x, y) if step == 1 and x.channels == width else y
    return [r.classify(r.conv(x, 1280, 1, then=activation), 1000)]


def mobilenet_v2(r, x):
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    return _inverted_residuals(r, x, [(stage[0], 3, *stage[1:]) for stage in stages], "relu6", squeeze=False)


def efficientnet_b0(r, x):
    stages = [(1, 3, 16, 1, 1), (6, 3, 24, 2, 2), (6, 5, 40, 2, 2), (6, 3, 80, 3, 2)]
    stages += [(6, 5, 112, 3, 1), (6, 5, 192, 4, 2), (6, 3, 320, 1, 1)]
    return _inverted_residuals(r, x, stages, "swish", squeeze=True)


def yolov4(r, x):
    def chain(x, width, sizes):
        for size in sizes:
            x = r.conv(x, width if size == 1 else 2 * width, size, then="leaky")
        return x

    x, scales = r.conv(x, 32, 3, then="mish"), []
    for width, count in (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4):
        x, half = r.conv(x, width, 3, 2, then="mish"), max(width // 2, 64)
        aside, y = r.conv(x, half, 1, then="mish"), r.conv(x, half, 1, then="mish")
        for _ in range(count):
            y = r.layer("add", r.conv(r.conv(y, width // 2, 1, then="mish"), half, 3, then="mish"), y)
        x = r.conv(r.concat(r.conv(y, half, 1, then="mish"), aside), width, 1, then="mish")
        scales.append(x)
    x = chain(x, 512, (1, 3, 1))
    pools = [r.max_pool(x, size, 1) for size in (5, 9, 13)]
    levels = [chain(r.concat(*pools[::-1], x), 512, (1, 3, 1))]
    for width, lateral in (256, scales[3]), (128, scales[2]):
        above = r.layer("upsample", chain(levels[-1], width, (1,)))
        levels.append(chain(r.concat(chain(lateral, width, (1,)), above), width, (1, 3, 1, 3, 1)))
    x = levels[2]
    heads = [r.conv(chain(x, 128, (3,)), 255, 1)]
    for width, lateral in (256, levels[1]), (512, levels[0]):
        x = chain(r.concat(r.conv(x, width, 3, 2, then="leaky"), lateral), width, (1, 3, 1, 3, 1))
        heads.append(r.conv(chain(x, width, (3,)), 255, 1))
    return heads


def yolov4_tiny(r, x):
    def conv(x, filters, size, stride=1):
        return r.conv(x, filters, size, stride, then="leaky")

    x = conv(conv(x, 32, 3, 2), 64, 3, 2)
    for width in 64, 128, 256:
        x = conv(x, width, 3)
        first = conv(r.layer("second_half", x, channels=width // 2, start=width // 2), width // 2, 3)
        merged = conv(r.concat(conv(first, width // 2, 3), first), width, 1)
        x = r.max_pool(r.concat(x, merged), 2, 2)
    x = conv(conv(x, 512, 3), 256, 1)
    coarse = r.conv(conv(x, 512, 3), 255, 1)
    return [coarse, r.conv(conv(r.concat(r.layer("upsample", conv(x, 128, 1)), merged), 256, 3), 255, 1)]


def yolo11n(r, x):
    def conv(x, filters, size=1, stride=1, groups=1):
        """With less gain, the result would hardly depend on the picture, and a fault could pass the check."""
        return r.conv(x, filters, size, stride, groups, then="swish", gain=2.2)

    def residual(x, narrow):
        return r.layer("add", x, conv(conv(x, narrow, 3), x.channels, 3))

    def c3k(x):
        half = x.channels // 2
        return conv(r.concat(residual(residual(conv(x, half), half), half), conv(x, half)), x.channels)

    def c3k2(x, filters, hidden, deep=False):
        a, b = r.halves(conv(x, 2 * hidden))
        return conv(r.concat(a, b, c3k(b) if deep else residual(b, hidden // 2)), filters)

    def c2psa(x):
        a, b = r.halves(conv(x, 256))
        both = r.layer("pixel_attention", r.conv(b, 256, 1), channels=128, heads=2, keys=32, values=64)
        mixed, values = (r.layer("pick", both, index=index) for index in (0, 1))
        b = r.layer("add", b, r.conv(r.layer("add", mixed, r.conv(values, 128, 3, groups=128)), 128, 1))
        return conv(r.concat(a, r.layer("add", b, r.conv(conv(b, 256), 128, 1))), 256)

    def head(x):
        sides = r.conv(conv(conv(x, 64, 3), 64, 3), 64, 1)
        for _ in range(2):
            x = conv(conv(x, x.channels, 3, groups=x.channels), 80)
        return r.concat(sides, r.conv(x, 80, 1))

    fine = c3k2(conv(c3k2(conv(conv(x, 16, 3, 2), 32, 3, 2), 64, 16), 64, 3, 2), 128, 32)
    middle = c3k2(conv(fine, 128, 3, 2), 128, 64, deep=True)
    pools = [conv(c3k2(conv(middle, 256, 3, 2), 256, 128, deep=True), 128)]
    for _ in range(3):
        pools.append(r.max_pool(pools[-1], 5, 1))
    coarse = c2psa(conv(r.concat(*pools), 256))
    middle = c3k2(r.concat(r.layer("upsample", coarse), middle), 128, 64)
    fine = c3k2(r.concat(r.layer("upsample", middle), fine), 64, 32)
    middle = c3k2(r.concat(conv(fine, 64, 3, 2), middle), 128, 64)
    coarse = c3k2(r.concat(conv(middle, 128, 3, 2), coarse), 256, 128, deep=True)
    grids = {
        stride: np.indices(np.array(r.inputs[0].shape[2:]) // stride)[::-1].reshape(2, -1) for stride in (8, 16, 32)
    }
    centres = np.concatenate(list(grids.values()), 1)[None] + 0.5
    strides = np.concatenate([np.full_like(grid[:1], stride) for stride, grid in grids.items()], 1)
    tables = [np.float32(table) for table in (np.arange(16).reshape(1, 16, 1, 1), centres, strides)]
    return [r.layer("boxes", head(fine), head(middle), head(coarse), weights=tables)]


def segnet(r, x):
    stages, pools = [(64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512)], []
    for widths in stages:
        for width in widths:
            x = r.conv(x, width, 3, then="relu")
        pools.append(r.layer("pool_with_indices", x))
        x = r.layer("pick", pools[-1], index=0)
    for widths in (512, 512, 512), (512, 512, 256), (256, 256, 128), (128, 64), (64,):
        x = r.layer("unpool", x, r.layer("pick", pools.pop(), index=1))
        for width in widths:
            x = r.conv(x, width, 3, then="relu")
    return [r.conv(x, 12, 3)]


def style(r, x):
    def unit(x, filters, size, stride=1):
        return r.layer("relu", r.instance_norm(r.conv(x, filters, size, stride)))

    x = unit(unit(unit(x, 32, 9), 64, 3, 2), 128, 3, 2)
    for _ in range(5):
        x = r.layer("add", x, r.instance_norm(r.conv(unit(x, 128, 3), 128, 3)))
    for width in 64, 32:
        x = unit(r.layer("upsample", x), width, 3)
    return [r.conv(x, 3, 9)]


def vit_b16(r, x):
    x = r.layer("channels_last", r.conv(x, 768, 16, 16))
    x = r.layer("tokens", x, weights=(r.noise((1, 1, 768)), r.noise((1, 197, 768), 0.1)))
    for _ in range(12):
        y = r.layer("attention", r.dense(r.layer_norm(x), 3 * 768), channels=768, length=197, heads=12, depth=64)
        x = r.layer("add", x, r.dense(y, 768))
        x = r.layer("add", x, r.dense(r.dense(r.layer_norm(x), 3072, then="gelu"), 768))
    return [r.dense(r.layer("first_token", r.layer_norm(x)), 1000)]


def convnext_t(r, x):
    def norm(x):
        return r.layer("channels_first", r.layer_norm(r.layer("channels_last", x)))

    for width, count in (96, 3), (192, 3), (384, 9), (768, 3):
        x = norm(r.conv(x, width, 4, 4)) if width == 96 else r.conv(norm(x), width, 2, 2)
        for _ in range(count):
            y = r.layer_norm(r.layer("channels_last", r.conv(x, width, 7, groups=width)))
            y = r.layer("scale", r.dense(r.dense(y, 4 * width, then="gelu"), width), weights=[r.noise(width, 0.5)])
            x = r.layer("add", x, r.layer("channels_first", y))
    return [r.dense(r.layer("flatten", norm(r.layer("mean", x))), 1000)]


NETWORKS = {
    "resnet50": (resnet50, (3, 224, 224)),
    "resnet50_uint8": (resnet50_uint8, (224, 224, 3)),
    "mobilenet_v2": (mobilenet_v2, (3, 224, 224)),
    "efficientnet_b0": (efficientnet_b0, (3, 224, 224)),
    "densenet121": (densenet121, (3, 224, 224)),
    "yolov4": (yolov4, (3, 608, 608)),
    "yolov4_tiny": (yolov4_tiny, (3, 416, 416)),
    "yolo11n": (yolo11n, (3, 640, 640)),
    "segnet": (segnet, (3, 352, 480)),
    "style": (style, (3, 512, 512)),
    "r3d18": (r3d18, (3, 16, 112, 112)),
    "vit_b16": (vit_b16, (3, 224, 224)),
    "convnext_t": (convnext_t, (3, 224, 224)),
}

DISTINCT = 3
"""A batch repeats this many pictures, so a CPU has the reference for all of it in seconds. No tile divides by 3."""

SIDE = 256


def _planes(r, batch, channels=64, side=SIDE):
    return r.input(np.resize(r.noise(1_000_003).astype(np.float16), (batch, channels, side, side)))


def _unpool(r, batch):
    x = _planes(r, batch, side=SIDE // 2)
    corners = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)[::2, ::2]
    places = np.resize(r.random.choice([0, 1, SIDE, SIDE + 1], 1_000_003), r.inputs[0].shape)
    return [r.layer("unpool", x, r.input(corners + places))]


def _pool(r, batch):
    both = r.layer("pool_with_indices", _planes(r, batch))
    return [r.layer("pick", both, index=index) for index in (0, 1)]


OPERATORS = {
    "eltwise": lambda r, n: [r.layer("weighted_sum", *(_planes(r, n) for _ in range(3)), coeffs=(2, 0.5, -1))],
    "shortcut": lambda r, n: [r.layer("shortcut", _planes(r, n), _planes(r, n, 32))],
    "pool_with_indices": _pool,
    "unpool": _unpool,
    "mvn_per_channel": lambda r, n: [r.layer("mvn", _planes(r, n), split_axis=2)],
    "mvn_across_channels": lambda r, n: [r.layer("mvn", _planes(r, n), split_axis=1)],
    "depthwise": lambda r, n: [r.conv(_planes(r, n), 64, 3, groups=64, then="relu6")],
}


def pictures_for(name, batch, seed=1):
    shape, random = NETWORKS[name][1], np.random.default_rng(seed)
    x = random.standard_normal((min(batch, DISTINCT), *shape), np.float32)
    return np.resize((128 + 58 * x).clip(0, 255).astype(np.uint8) if name.endswith("uint8") else x, (batch, *shape))


def recipe_of(name, batch):
    r = Recipe()
    outputs = (
        OPERATORS[name](r, batch) if name in OPERATORS else NETWORKS[name][0](r, r.input(pictures_for(name, batch)))
    )
    r.outputs = tuple(output.index for output in outputs)
    return r
