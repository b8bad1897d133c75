"""Models whose sizes depend on their input, with seeded weights, exported from PyTorch as their users do.

usage: python -m benchmarks.exports FOLDER PHOTO [NAME ...]
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.models import detection

from benchmarks.media import frames

CLASSES, BINS, MOST_BOXES = 80, 16, 300


def unit(inputs, outputs, size=1, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, count=1, residual=True):
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = unit(inputs, outputs), unit((2 + count) * half, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(count))

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(nn.Module):
    """An anchor-free detector of 3 million weights, which ends in a threshold, NMS by class and rows of zeros."""

    threshold = 0.25

    def __init__(self):
        super().__init__()
        self.stem, widths = unit(3, 16, 3, 2), (64, 128, 256)
        stages = (32, 1), (64, 2), (128, 2), (256, 1)
        self.stages = nn.ModuleList(nn.Sequential(unit(n // 2, n, 3, 2), CrossStage(n, n, k)) for n, k in stages)
        self.narrow, self.pooled = unit(256, 128), unit(512, 256)
        self.down = nn.ModuleList(CrossStage(3 * n, n, residual=False) for n in (128, 64))
        self.shrink = nn.ModuleList(unit(n, n, 3, 2) for n in (64, 128))
        self.up = nn.ModuleList(CrossStage(3 * n, 2 * n, residual=False) for n in (64, 128))
        self.sides, self.classes = (
            nn.ModuleList(nn.Sequential(unit(n, k, 3), unit(k, k, 3), nn.Conv2d(k, k, 1)) for n in widths)
            for k in (4 * BINS, CLASSES)
        )

    def levels(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps[-1])]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        path = [self.pooled(torch.cat(pools, 1))]
        for block, lateral in zip(self.down, maps[-2:1:-1], strict=True):
            path.append(block(torch.cat([nn.functional.interpolate(path[-1], scale_factor=2.0), lateral], 1)))
        levels = [path.pop()]
        for shrink, block in zip(self.shrink, self.up, strict=True):
            levels.append(block(torch.cat([shrink(levels[-1]), path.pop()], 1)))
        return [(a(x), b(x)) for x, a, b in zip(levels, self.sides, self.classes, strict=True)]

    def rows(self, x):
        boxes, scores = [], []
        for (sides, classes), stride in zip(self.levels(x), (8, 16, 32), strict=True):
            grid = np.indices([int(n) for n in sides.shape[2:]], np.float32)[::-1].reshape(2, -1) + 0.5
            reach = (sides.view(4, BINS, -1).softmax(1) * torch.arange(BINS)[:, None]).sum(1)
            boxes.append(torch.cat([torch.tensor(grid) - reach[:2], torch.tensor(grid) + reach[2:]]) * stride)
            scores.append(classes.view(CLASSES, -1))
        return torch.cat(boxes, 1).T, torch.cat(scores, 1).T

    def forward(self, x):
        boxes, scores = self.rows(x)
        scores, classes = scores.sigmoid().max(1)
        likely = scores > self.threshold
        boxes, scores, classes = boxes[likely], scores[likely], classes[likely].float()[:, None]
        kept = torchvision.ops.nms(boxes / x.shape[2] + 4 * classes, scores, 0.45)[:MOST_BOXES]
        found = torch.cat([boxes[kept], scores[kept][:, None], classes[kept]], 1)
        return nn.functional.pad(found, (0, 0, 0, MOST_BOXES - found.shape[0]))[None]


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        widths, layers = (1, 64, 128, 256, 256, 512, 512), []
        for inputs, outputs, pool in zip(widths, widths[1:], (2, 2, None, (2, 1), None, (2, 1)), strict=False):
            layers += [unit(inputs, outputs, 3, activation=nn.ReLU), *([nn.MaxPool2d(pool)] if pool else [])]
        self.features = nn.Sequential(*layers, nn.Conv2d(512, 512, 2), nn.ReLU())
        self.lstm, self.letters = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, x):
        return self.letters(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0]).log_softmax(2)


def settle(module, run):
    """Gives the batch norms the statistics of real pictures, without which every frame would give the same."""
    for layer in module.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = None
    run()
    return module.eval()


def yolo(x):
    """On average, 200 cells pass the threshold."""
    module = Yolo()
    settle(module, lambda: module.levels(x))
    best = torch.cat([module.rows(one[None])[1].max(1).values for one in x])
    shift = best.topk(200 * len(x)).values[-1] - np.log(module.threshold / (1 - module.threshold))
    for head in module.classes:
        head[-1].bias -= shift
    return module


def rcnn(make, x):
    """Some tens of boxes pass the threshold."""
    module = make(weights=None, weights_backbone=None, min_size=x.shape[2], max_size=x.shape[3])
    for name, layer in module.backbone.named_modules():
        if name.endswith("bn3"):  # As in a trained network, a block changes its input only a little.
            layer.weight *= 0.2
    settle(module, lambda: module(x[:4]))
    module.roi_heads.box_predictor.cls_score.weight *= 8
    module.roi_heads.score_thresh = 0
    module.roi_heads.score_thresh = float(module(x[:1])[0]["scores"][30:32].mean())  # No score ties with it.
    return module


def ssdlite(x):
    module = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=21)
    return settle(module, lambda: module(x))


MODELS = {
    "yolo": (yolo, (320, 320)),
    "faster_rcnn": (lambda x: rcnn(detection.fasterrcnn_resnet50_fpn, x), (480, 640)),
    "mask_rcnn": (lambda x: rcnn(detection.maskrcnn_resnet50_fpn, x), (480, 640)),
    "ssdlite": (ssdlite, (320, 320)),
    "crnn": (lambda x: Crnn().eval(), (32, 100)),
}


@torch.no_grad()
def export(name, folder, photo):
    """Writes NAME.onnx, and the module as NAME.pt."""
    make, size = MODELS[name]
    torch.manual_seed(0)
    x = torch.from_numpy(np.concatenate(list(frames(photo, size, 16))))
    module, path = make(x), Path(folder, f"{name}.onnx")
    x, free = (x[:1, :1], {"x": {3: "width"}}) if name == "crnn" else (x[:1], None)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), path, input_names=["x"], dynamic_axes=free, opset_version=17, dynamo=False)
    if "rcnn" in name:
        torch.save(module, path.with_suffix(".pt"))
    return path


if __name__ == "__main__":
    for name in sys.argv[3:] or MODELS:
        print(export(name, *sys.argv[1:3]), flush=True)
