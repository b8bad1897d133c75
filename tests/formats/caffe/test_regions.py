"""The layers of Faster R-CNN and R-FCN, against OpenCV."""

import numpy as np
import pytest

import weldnn
from tests.formats.caffe.models import assert_close, definition, layer, noise, opencv_net, run_opencv

ANCHORS = "ratio: 0.5 ratio: 1 ratio: 2 scale: 2 scale: 3"
INFO = np.float32([[90, 120, 1.5]])


def run(text, feeds, device):
    with weldnn.load(text, device=device) as net:
        return list(net.run(feeds).values())


def heads(anchors=6):
    scores = np.random.default_rng(0).permutation(2 * anchors * 48).reshape(1, -1, 6, 8) + 1
    return {"s": np.float32(scores / scores.size), "d": noise(1, 4 * anchors, 6, 8) * 0.4, "info": INFO}


def shapes(feeds):
    return {name: x.shape for name, x in feeds.items()}


@pytest.mark.parametrize(("before", "after"), [(200, 30), (20, 40)])
def test_proposal(device, before, after):
    options = f"{ANCHORS} feat_stride: 16 base_size: 12 min_size: 16 pre_nms_topn: {before} post_nms_topn: {after}"
    feeds = heads()
    text = definition(
        shapes(feeds), layer("Proposal", f"proposal_param {{ {options} nms_thresh: 0.5 }}", "s d info", "r p")
    )
    net = opencv_net(text)
    for name, x in feeds.items():
        net.setInput(x, name)
    (boxes, scores), (wanted_boxes, wanted_scores) = run(text, feeds, device), net.forwardAndRetrieve(["r"])[0]
    used = np.count_nonzero(scores)
    assert boxes.shape == wanted_boxes.shape
    assert used == after if before > after else 0 < used < before
    assert_close(boxes[:used], wanted_boxes[:used], 1e-5)
    assert_close(scores[:used], wanted_scores[:used])
    assert not boxes[used:].any()


def test_the_python_proposal_layer_also_drops_small_boxes():
    feeds, python = (
        heads(),
        """python_param { module: 'rpn.proposal_layer' layer: 'ProposalLayer'
        param_str: "'feat_stride': 16 \\n'scales': [2, 3]" }""",
    )
    (found,) = run(definition(shapes(feeds), layer("Python", python, "s d info")), feeds, "cpu")
    native = definition(shapes(feeds), layer("Proposal", f"proposal_param {{ {ANCHORS} }}", "s d info"))
    (everything,) = run(native, feeds, "cpu")
    sides = [(rows[:, 3:] - rows[:, 1:3] + 1)[rows.any(1)].min(1) for rows in (found, everything)]
    assert sides[0].min() >= 24 > sides[1].min()
    np.testing.assert_array_equal(found[0], everything[: len(sides[1])][sides[1] >= 24][0])


POOL = layer("PSROIPooling", "psroi_pooling_param { spatial_scale: 0.25 output_dim: 2 group_size: 3 }", "x r")


def test_position_sensitive_pooling(device):
    rois = [[0, 0, 0, 34, 26], [1, 3.5, 2.5, 20.2, 17.7], [1, -9, -6.5, 8, 9], [0, 50, 3, 60, 9], [0, 9, 9, 4, 4]]
    feeds = {"x": noise(2, 18, 7, 9), "r": np.float32(rois)}
    text = definition(shapes(feeds), POOL)
    assert_close(*run(text, feeds, device), *run_opencv(opencv_net(text), feeds, "y"))


@pytest.mark.parametrize("picture", [-1, 1, np.nan])
def test_a_box_of_a_picture_that_is_not_there(device, picture):
    feeds = {"x": noise(1, 18, 4, 4), "r": np.float32([[picture, 0, 0, 5, 5]])}
    with pytest.raises(weldnn.InputError, match="a box names a picture that is not in the batch"):
        run(definition(shapes(feeds), POOL), feeds, device)


@pytest.mark.parametrize("clip", [False, True])
def test_detections_in_pixels(device, clip):
    rng = np.random.default_rng(0)
    low = rng.uniform(0, 30, (20, 2))
    priors = np.float32(np.hstack([low, low + rng.uniform(5, 20, (20, 2))])).reshape(1, 1, 80)
    feeds = {"d": noise(1, 240) * 0.2, "s": rng.random((1, 60), np.float32), "p": priors, "x": noise(1, 1, 36, 40)}
    options = f"""detection_output_param {{ num_classes: 3 share_location: false background_label_id: 0 keep_top_k: 40
        nms_param {{ nms_threshold: 0.3 }} code_type: CENTER_SIZE variance_encoded_in_target: true
        confidence_threshold: 0.1 normalized_bbox: false clip: {str(clip).lower()} }}"""
    text = definition(shapes(feeds), layer("DetectionOutput", options, "d s p x"))
    (wanted,) = run_opencv(opencv_net(text), feeds, "y")
    assert_close(*run(text, feeds, device), wanted[:, :, np.argsort(-wanted[0, 0, :, 2], kind="stable")], 1e-5)


def test_heads_that_do_not_suit_the_anchors():
    with pytest.raises(weldnn.ModelError, match="9 anchors need one picture's 18 maps of scores and 36 of offsets"):
        weldnn.load(definition(shapes(heads()), layer("Proposal", "", "s d info")), device="cpu")
