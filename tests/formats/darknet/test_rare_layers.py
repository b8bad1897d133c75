"""The sections and options of older and experimental networks, against plain computations of what Darknet defines."""

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg, noise, weights
from tests.formats.darknet.test_layers import check, convolve, decode, logistic, normalized, run, statistics
from weldnn import vision

PARENTS = [-1, -1, 0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 7]


def leaky(x):
    return np.maximum(x, 0.1 * x)


def test_crop_takes_the_centre(device):
    x = noise(2, 3, 7, 8)
    check(run(device, "[crop] crop_width=3 crop_height=4 flip=1 shift=.2", x), 2 * x[..., 1:5, 2:5] - 1)
    check(run(device, "[crop] crop_width=8 crop_height=1 noadjust=1", x), x[..., 3:4, :])


@pytest.mark.parametrize(("size", "stride", "pad", "places"), [(3, 2, 1, (3, 2)), (2, 1, 0, (4, 3))])
def test_local_has_filters_for_each_place(device, size, stride, pad, places):
    x, bias, kernels = noise(2, 3, 5, 4), noise(4, *places), noise(*places, 4, 3, size, size)
    expected = np.zeros((2, 4, *places))
    for i, j in np.ndindex(places):
        expected[..., i, j] = convolve(x, kernels[i, j], (stride, stride), pad)[..., i, j]
    layer = f"[local] filters=4 size={size} stride={stride} pad={pad} activation=leaky"
    check(run(device, layer, x, weights(bias, kernels)), leaky(expected + bias))


@pytest.mark.parametrize("signs_only", [0, 1])
def test_xnor_multiplies_signs_and_pads_with_minus_one(device, signs_only):
    x, kernel, bias, terms = noise(1, 3, 4, 5), noise(4, 3, 3, 3), noise(4), statistics(4)
    signs = np.pad(np.sign(x), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-1)
    y = normalized(convolve(signs, np.sign(kernel) * np.abs(kernel).mean((1, 2, 3), keepdims=True)), *terms, bias)
    layer = f"[convolutional] xnor=1 bin_output={signs_only} filters=4 size=3 pad=1 batch_normalize=1 activation=leaky"
    check(run(device, layer, x, weights(bias, *terms, kernel)), y if signs_only else leaky(y))


def test_a_layer_shares_an_earlier_ones_weights(device):
    x, kernel, bias = noise(1, 3, 5, 5), noise(3, 3, 3, 3), noise(3)
    layer = "[convolutional] filters=3 size=3 pad=1 activation=linear"
    y = run(device, f"{layer} {layer} share_index=-1 dilation=2", x, weights(bias, kernel))
    check(y, convolve(convolve(x, kernel, padding=1) + bias[:, None, None], kernel, (1, 1), 2, 2) + bias[:, None, None])


@pytest.mark.parametrize(("kind", "taps"), [(1, [0.25, 0.5, 0.25]), (2, [0.5, 0.5])])
def test_antialiasing_moves_the_stride_to_a_blur(device, kind, taps):
    x, kernel, bias = noise(1, 3, 5, 6), noise(3, 3, 1, 1), noise(3)

    def blurred(y):
        return convolve(y, np.tile(np.outer(taps, taps), (3, 1, 1, 1)), (2, 2), len(taps) - 2, groups=3)

    layer = f"[convolutional] filters=3 stride=2 antialiasing={kind} activation=leaky"
    check(run(device, layer, x, weights(bias, kernel)), blurred(leaky(convolve(x, kernel) + bias[:, None, None])))
    pooled = run(device, "[maxpool] size=2 stride=1", x)
    check(run(device, f"[maxpool] size=2 stride=2 antialiasing={kind}", x), blurred(pooled))


@pytest.mark.parametrize("kept", [1, 2])
def test_pooling_across_channels(device, kept):
    x = noise(2, 6, 3, 4)
    y = run(device, f"[maxpool] maxpool_depth=1 out_channels={kept} size=1 stride=1", x)
    check(y, x.reshape(2, -1, kept, 3, 4).max(1))


@pytest.mark.parametrize(("point", "shift"), [("center", 0), ("left_top", 0.5), ("right_bottom", -0.5)])
def test_gaussian_yolo_lowers_scores_by_the_uncertainty(device, point, shift):
    x = noise(2, 2, 12, 2, 3)
    expected = decode(
        x[:, :, [0, 2, 4, 6, 8, 9, 10, 11]].reshape(2, 16, 2, 3), np.array([[5, 6], [1, 2]]), (3, 2), 0, 1.2
    )
    expected[..., :2] += expected[..., 2:4] * shift
    expected[..., 5:] *= 1 - logistic(x[:, :, 1:8:2]).mean(2).transpose(0, 2, 3, 1).reshape(2, -1, 1)
    expected[..., 5:] *= expected[..., 5:] > 0.1
    layer = f"[Gaussian_yolo] classes=3 num=3 anchors=1,2,3,4,5,6 mask=2,0 scale_x_y=1.2 thresh=.1 yolo_point={point}"
    check(run(device, layer, x.reshape(2, 24, 2, 3)), expected)


@pytest.mark.parametrize("flag", [0, 1])
def test_detection_decodes_the_first_yolos_grid(device, flag):
    x, rows = noise(2, 117, 1, 1), []
    for flat in x.reshape(2, -1):
        for cell, box in np.ndindex(9, 2):
            classes, objectness = flat[3 * cell :][:3], flat[27 + 2 * cell + box]
            left, top, *size = flat[45 + 8 * cell + 4 * box :][:4]
            scores = objectness * (np.exp(classes) / np.exp(classes).sum() if flag else classes)
            centre = (left + cell % 3) / 3, (top + cell // 3) / 3
            rows.append([*centre, *np.power(size, 1 + flag), objectness, *scores * (scores > 0.001)])
    y = run(device, f"[detection] coords=4 side=3 num=2 classes=3 sqrt={flag} softmax={flag} rescore=1", x)
    check(y, np.reshape(rows, (2, 18, 8)))


def test_a_detector_takes_the_first_yolos_scores_above_one():
    layers = "[avgpool] [connected] output=6 activation=linear [detection] coords=4 side=1"
    stored = weights([1.1, 1, 0.5, 0.5, 0.5, 0.25], np.zeros((6, 3)))
    found = vision.Detector(cfg(layers), stored, device="cpu")(np.zeros((40, 80, 3), np.uint8))
    check(found.scores, [1.1])
    check(found.boxes, [[20, 15, 60, 25]])


def tree_probabilities(logits):
    """Among siblings, and from the root."""
    powers = np.exp(logits.astype(float))
    conditional = np.stack(
        [powers[..., i] / powers[..., np.equal(PARENTS, p)].sum(-1) for i, p in enumerate(PARENTS)], -1
    )
    absolute = conditional.copy()
    for i, parent in enumerate(PARENTS):
        absolute[..., i] *= absolute[..., parent] if parent >= 0 else 1
    return conditional, absolute


def with_tree(folder, layer, shape, place="data/my.tree", parents=PARENTS):
    """Laid out as Darknet's own folder is."""
    for name in "cfg", "data":
        (folder / name).mkdir()
    (folder / place).write_bytes("".join(f"n{i} {p}\r\n" for i, p in enumerate(parents)).encode() + b"\r\n")
    (folder / "cfg/m.cfg").write_bytes(cfg(f"{layer} tree=data/my.tree", *shape[1:]))
    return folder / "cfg/m.cfg"


@pytest.mark.parametrize("place", ["data/my.tree", "cfg/my.tree"])
def test_softmax_tree(device, tmp_path, place):
    x, names = noise(2, 13, 1, 1) * 4, ["softmax_0", "softmax_0/absolute"]
    with weldnn.load(
        with_tree(tmp_path, "[softmax] temperature=2", x.shape, place), device=device, outputs=names
    ) as net:
        for y, expected in zip(net.run(x).values(), tree_probabilities(x[..., 0, 0] / 2), strict=True):
            check(y, expected[..., None, None])


def test_a_region_with_a_tree_scores_the_deepest_likely_class(device, tmp_path):
    x = noise(2, 18, 3, 4) * 3
    expected, absolute = decode(x, np.array([[1, 2]]), (4, 3), 0), tree_probabilities(x[:, 5:].transpose(0, 2, 3, 1))[1]
    for row, likelihoods in zip(expected.reshape(-1, 18), absolute.reshape(-1, 13), strict=True):
        scores = row[4] * likelihoods * (np.arange(13) == np.flatnonzero(likelihoods > 0.5)[-1])
        row[5:] = scores * (scores > 0.1)
    with weldnn.load(with_tree(tmp_path, "[region] classes=13 anchors=1,2 thresh=.1", x.shape), device=device) as net:
        check(net.run(x)["detection_out"], expected)


@pytest.mark.parametrize(
    ("place", "parents", "cause"),
    [
        ("my.tree", PARENTS, "there is no such file; put my.tree beside the cfg"),
        ("cfg/my.tree", PARENTS[:5], "has 5 classes, and the layer has 13"),
        ("cfg/my.tree", [-1, 1, *PARENTS[2:]], "my.tree:2: expected a name, then -1 or an earlier class's position"),
        ("cfg/my.tree", ["x"], "my.tree:1: expected a name"),
    ],
)
def test_a_bad_tree_is_named(tmp_path, place, parents, cause):
    with pytest.raises(weldnn.ModelError, match=f"m.cfg:6: .*tree=data/my.tree: .*{cause}"):
        weldnn.load(with_tree(tmp_path, "[softmax]", (1, 13, 1, 1), place, parents), device="cpu")


def test_a_contrastive_loss_beside_a_detector_is_no_output():
    layers = "[dropout] [yolo] classes=1 anchors=1,2 [route] layers=0 [contrastive] classes=1 yolo_layer=-2"
    assert [spec.name for spec in weldnn.load(cfg(layers, 6), device="cpu").outputs] == ["yolo_1"]


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ("[crop] crop_width=9 crop_height=2", r"cannot crop \(2, 9\) from a map of \(6, 8\)"),
        ("[local] size=5 pad=1", "pad=1: this suits only size=3"),
        ("[detection] coords=4 side=2 classes=3", "side=2, num=1 and classes=3 need 32 values, not 144"),
        ("[Gaussian_yolo] classes=1 anchors=1,2", "need filters=10 in the layer before"),
        ("[convolutional] xnor=1 size=3 dilation=2", "xnor=1: this takes no groups, dilation"),
        ("[convolutional] filters=3 [convolutional] filters=2 share_index=0", "expected a convolution with filters"),
        ("[maxpool] maxpool_depth=1 out_channels=2", "this does not divide 3 channels"),
        ("[crnn] output=3", "recurrent layers are not supported"),
    ],
)
def test_what_does_not_fit_is_refused(layers, cause):
    with pytest.raises(weldnn.ModelError, match=cause):
        weldnn.load(cfg(layers), "random", device="cpu")


def test_local_fixes_the_input_size():
    with pytest.raises(weldnn.InputError, match="the input size is fixed"):
        weldnn.load(cfg("[local] size=3"), "random", device="cpu").run(noise(1, 3, 7, 8))
