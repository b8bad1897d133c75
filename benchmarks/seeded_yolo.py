"""Ultralytics' own models with seeded weights that find dozens of things in a photo. It is a reference only."""

import os
import warnings

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")  # It reads them on import.

import numpy as np
import torch
import ultralytics
from torch import nn
from ultralytics.data.augment import LetterBox

CANDIDATES = 100


def loaded(path):
    return (ultralytics.RTDETR if "rtdetr" in os.path.basename(path) else ultralytics.YOLO)(path)


@torch.no_grad()
def seeded(name, picture, size, folder):
    """The model of NAME.yaml, saved in the folder. In this BGR picture, `CANDIDATES` cells pass the threshold."""
    torch.manual_seed(0)
    model = loaded(f"{name}.yaml")
    network, head = model.model.eval(), model.model.model[-1]
    x = torch.from_numpy(LetterBox((size, size))(image=picture)[..., ::-1].copy()).permute(2, 0, 1)[None] / 255
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):  # The bias keeps a deep random network from magnifying rounding.
            layer.train().momentum = None
            layer.bias += 1
    network(torch.cat([x, x.flip(3)]))
    network.eval()
    for branch in [getattr(head, name, None) for name in ("cv3", "one2one_cv3")]:
        if branch is not None:
            _spread(network, [level[-1] for level in branch], x)
    if "rtdetr" in name:
        _spread(network, head.dec_score_head[-1:], x)
    model.ckpt = {}
    model.save(path := folder / f"{name}.pt")
    return path


def _spread(network, layers, x):
    """Gives each class's logits a mean of 0 and a deviation of 2, and then lowers them all."""
    logits = []

    def note(layer, inputs, y):
        axis = 1 if isinstance(layer, nn.Conv2d) else 2
        deviation, mean = torch.std_mean(y.movedim(axis, 0).flatten(1), 1)
        gain = 2 / deviation
        layer.weight *= gain.view(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.copy_((layer.bias - mean) * gain)
        logits.append(layer.forward(*inputs).amax(axis).flatten())

    hooks = [layer.register_forward_hook(note) for layer in layers]
    network(x)
    for hook, layer in zip(hooks, layers, strict=True):
        hook.remove()
        if logits:
            layer.bias -= torch.cat(logits).topk(CANDIDATES + 1).values[-2:].mean() - np.log(0.25 / 0.75)


def exported(path, size, **options):
    with warnings.catch_warnings(action="ignore"):
        return loaded(path).export(format="onnx", imgsz=size, device="cpu", **options)
