"""Networks that several tests draw on a `Sketch`."""

import numpy as np


def branches(t, size=7):
    """A deep, split convolution; branches that meet in a concatenation; a normalisation whose statistics split."""
    x = t.activation(t.conv(t.x(1, 64, size, size), t.w(32, 64, 3, 3), t.w(32), padding=1), "relu")
    left, right = t.mix(x, 32, 16), t.max_pool(t.mix(x, 32, 16), 3, stride=1, padding=1)
    joined = t.mvn(t.concat([left, right]), 1) + x
    return t.mix(joined, 32), t.global_pool(joined)


def resnet50(t, batch):
    def conv(x, channels, filters, size, stride=1):
        weights = np.broadcast_to(np.float32(0.01), (filters, channels, size, size))
        return t.conv(x, weights, t.w(filters), stride=stride, padding=size // 2)

    def relu(x):
        return t.activation(x, "relu")

    image = t.given(np.broadcast_to(np.float32(0), (batch, 3, 224, 224)))
    x, channels = t.max_pool(relu(conv(image, 3, 64, 7, 2)), 3, stride=2, padding=1), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = relu(conv(relu(conv(x, channels, width, 1)), width, width, 3, stride))
            skip = conv(x, channels, 4 * width, 1, stride) if block == 0 else x
            x, channels = relu(conv(y, width, 4 * width, 1) + skip), 4 * width
    return t.linear(t.flatten(t.global_pool(x)), t.w(1000, channels), t.w(1000))
