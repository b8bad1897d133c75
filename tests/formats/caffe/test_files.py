"""Definitions and weights as people save them, get them wrong and damage them."""

import random
import re

import numpy as np
import pytest

import weldnn
from tests.formats.caffe.models import (
    assert_close,
    caffemodel,
    definition,
    layer,
    noise,
    opencv_net,
    random_blobs,
    run_opencv,
)
from tests.formats.caffe.test_detection import DETECTORS, detector, roi_pooling
from tests.formats.caffe.test_layers import AGAINST_FORMULAS, AGAINST_OPENCV, segnet
from weldnn import ModelError
from weldnn.formats import caffe
from weldnn.formats.caffe.binary import net_message
from weldnn.formats.source import Source

NET = """\
name: "small"
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 2 dim: 6 dim: 6 } } }
layer {
  name: "conv"
  type: "Convolution"
  bottom: "data"
  top: "conv"
  param { lr_mult: 1 }
  convolution_param {
    num_output: 4
    kernel_size: 3
    group: 2
    stride: 1
    weight_filler { type: "xavier" }
  }
}
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" relu_param { negative_slope: 0.5 } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "out" inner_product_param { num_output: 3 } }
"""
OLD_NET = """\
input: "data" input_dim: 1 input_dim: 2 input_dim: 6 input_dim: 6
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv" blobs_lr: 1 weight_decay: 0
         convolution_param { num_output: 4 kernel_size: 3 group: 2 } }
layers { name: "relu" type: RELU bottom: "conv" top: "conv" relu_param { negative_slope: 0.5 } }
layers { name: "pool" type: POOLING bottom: "conv" top: "pool" pooling_param { pool: AVE kernel_size: 2 stride: 2 } }
layers { name: "fc" type: INNER_PRODUCT bottom: "pool" top: "out" inner_product_param { num_output: 3 } }
"""
BLOBS = {"conv": [noise(4, 1, 3, 3), noise(4)], "fc": [noise(3, 16), noise(3)]}
WEIGHTS = caffemodel(BLOBS)
X = noise(1, 2, 6, 6)


def run(text=NET, weights=WEIGHTS, **options):
    return weldnn.load(text.encode() if isinstance(text, str) else text, weights, device="cpu", **options).run(X)


def read(text=NET, weights=WEIGHTS, blobs=None):
    source = Source("net.prototxt", text.encode() if isinstance(text, str) else text)
    return caffe.read(source, Source("net.caffemodel", weights) if isinstance(weights, bytes) else weights, blobs)


@pytest.mark.parametrize(("text", "old_form"), [(NET, False), (OLD_NET, True), (NET, True)])
def test_both_forms_agree_with_opencv(text, old_form):
    weights = caffemodel(BLOBS, old_form)
    assert_close(run(text, weights)["out"], run_opencv(opencv_net(NET.encode(), WEIGHTS), {"data": X}, ["fc"])[0])
    listed = caffe.layers(Source.open(text.encode()), Source.open(weights))
    assert [found.type for found in listed] == ["Convolution", "ReLU", "Pooling", "InnerProduct"]


TRAINING = """
layer { name: "feed" type: "AnnotatedData" top: "data" include { phase: TRAIN } annotated_data_param { a { b: 1 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "out" bottom: "label" top: "loss" exclude { phase: TEST } }
layer { name: "staged" type: "ReLU" bottom: "out" top: "out" include { stage: "debug" } include { min_level: 1 } }
"""
SPELLINGS = {
    "crlf": NET.replace("\n", "\r\n"),
    "cr": "# Old Mac\r" + NET.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + NET,
    "tabs": NET.replace(" ", "\t"),
    "spaces": NET.replace(":", " : ") + "\n\n  ",
    "no spaces": NET.replace(": ", ":").replace(" {", "{").rstrip(),
    "one line": NET.replace("\n", " "),
    "comments": '# Réseau { "\n' + NET.replace("\n", " # } 'é\n"),
    "latin-1 comment": b"# R\xe9seau\n" + NET.encode(),
    "trailing commas": re.sub(r'(["\d}])\n', r"\1,\n", NET),
    "semicolons": re.sub(r'(["\d}])\n', r"\1;\n", NET),
    "lists": NET.replace("dim: 1 dim: 2 dim: 6 dim: 6", "dim: [1, 2, 6, 6,]").replace("size: 3", "size: [3, 3]"),
    "single quotes": NET.replace('"', "'"),
    "colons and angles": NET.replace("{", ": <").replace("}", ">"),
    "numbers": NET.replace("0.5", "5e-1f").replace("num_output: 4", "num_output: 0x4").replace("AVE", "1"),
    "another layer's options": NET.replace("relu_param", "scale_param { bias_term: true } relu_param"),
    "training layers": NET + TRAINING,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_give_the_same_result(name):
    np.testing.assert_equal(weldnn.load(read(SPELLINGS[name]), device="cpu").run(X), run())


def test_paths_may_be_upper_case_and_not_ascii(tmp_path):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    (folder / "NET.PROTOTXT").write_text(NET)
    (folder / "NET.CAFFEMODEL").write_bytes(WEIGHTS)
    np.testing.assert_equal(weldnn.load(folder / "NET.PROTOTXT", folder / "NET.CAFFEMODEL", device="cpu").run(X), run())


def test_the_state_chooses_layers():
    np.testing.assert_equal(run('state { stage: "debug" }' + NET + TRAINING)["out"], run()["out"].clip(0))


MISTAKES = [
    ("num_output: 4", "num_ouput: 4", 10, "'num_ouput'; did you mean 'num_output'"),
    ("group: 2", "grop: 2", 12, "'grop'; did you mean 'group'"),
    ("stride: 1", "strides: 1", 13, "'strides'; did you mean 'stride'"),
    ("stride: 1", "hole: 2", 13, "unsupported option 'hole'"),
    ("convolution_param", "convolution_parm", 9, "did you mean 'convolution_param'"),
    ("relu_param", "relu_params", 17, "did you mean 'relu_param'"),
    ('bottom: "data"', 'botom: "data"', 6, "did you mean 'bottom'"),
    ('type: "Convolution"', 'typ: "Convolution"', 5, "did you mean 'type'"),
    ('bottom: "data"', 'bottom: "date"', 6, "its bottom 'date'; did you mean 'data'"),
    ('"Convolution"', '"Convolutoin"', 5, "type 'Convolutoin'; did you mean 'Convolution'"),
    ('"Input"', '"ImageData"', 2, "use the deploy definition"),
    ('name: "small"', 'nane: "small"', 1, "no field 'nane'"),
    ('name: "small"', 'input: "extra"', 1, "needs one input_shape or four input_dim"),
    ('name: "small"', "layers { }", 2, "cannot mix"),
    ("num_output: 4", "", 9, "num_output is missing"),
    ("num_output: 4", "num_output: 4.5", 10, "num_output must be a whole number"),
    ("num_output: 4", 'num_output: "4"', 10, "num_output must be a whole number"),
    ("num_output: 4", "num_output = 4", 10, "expected ':' or '{' after 'num_output'"),
    ("stride: 1", "stride: 0", 13, "stride must be a whole number from 1"),
    ("stride: 1", "stride: [1, 1, 1]", 3, "3 entries for 2 spatial axes"),
    ("stride: 1", "stride: 1 stride_h: 1 stride_w: 1", 3, "either stride or stride_h and stride_w"),
    ("stride: 1", "group: 1", 13, "group is given more than once"),
    ("group: 2", "group: 3", 3, "3 groups must divide"),
    ("AVE", "AVG", 18, "pool must be MAX or AVE, not AVG"),
    ("kernel_size: 2", "kernel_size: 9", 18, "larger than the padded input"),
    ("0.5", "0,5", 17, "expected a field's name, found '5'"),
    ("0.5", "nan", 17, "must be a finite number"),
    ('top: "pool"', 'top: "data"', 18, "its top 'data' is another layer's"),
    ('bottom: "pool"', 'bottom: "pool" bottom: "conv"', 19, "2 bottoms and takes 1"),
    ('name: "conv"', 'name: "conv', 4, "a string is not closed"),
    ("num_output: 3 } }", "num_output: 3 }", 19, "the file ends before this block's '}'"),
    ("num_output: 3 } }", "num_output: 3 } } }", 19, "found '}'"),
    ("num_output: 3 }", "num_output: 3 }" + " a {" * 2000, 19, "nested too deeply"),
]


@pytest.mark.parametrize(("old", "new", "line", "reason"), MISTAKES, ids=[mistake[-1] for mistake in MISTAKES])
def test_a_mistake_is_named_with_its_line(old, new, line, reason):
    with pytest.raises(ModelError, match=rf"^net\.prototxt:{line}: .*{re.escape(reason)}"):
        read(NET.replace(old, new))


def test_every_unknown_type_is_listed_at_once():
    with pytest.raises(ModelError, match=r":17: .*'Python'.*\n.*:18: .*'LSTM'"):
        read(NET.replace('"ReLU"', '"Python"').replace('"Pooling"', '"LSTM"'))


def test_files_in_the_wrong_order_are_explained():
    with pytest.raises(ModelError, match=r"the \.prototxt comes before the weights"):
        read(caffemodel({"conv": [np.zeros(3)]}), NET.encode())
    with pytest.raises(ModelError, match=r"net\.caffemodel: .*not a \.caffemodel"):
        read(NET, NET.encode())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fc": []}, ":19: layer 'fc' .* not in net.caffemodel"),
        ({"conv": [noise(4, 1, 3, 3)]}, ":3: layer 'conv' .* only 1 of its blobs"),
        ({"conv": [*BLOBS["conv"], noise(4)]}, "call for 2 blobs, but it has 3"),
        ({"conv": [noise(4, 3, 1, 3), noise(4)]}, r"must have shape \(4, 1, 3, 3\), but has \(4, 3, 1, 3\)"),
        ({"fc": [noise(16, 3), noise(3)]}, r"must have shape \(3, 16\)"),
        ({"pool": [noise(3)]}, "call for 0 blobs"),
    ],
)
def test_mismatched_weights_are_refused(changes, reason):
    with pytest.raises(ModelError, match=reason):
        read(weights=caffemodel(BLOBS | changes))


def test_weights_cut_at_any_byte_are_refused():
    for length in range(len(WEIGHTS)):
        with pytest.raises(ModelError, match=r"net\.caffemodel"):
            read(weights=WEIGHTS[:length])


def test_a_blob_with_too_few_values_is_refused():
    net = net_message().FromString(WEIGHTS)
    net.layer[1].blobs[1].data[0] = bytes(8)
    with pytest.raises(ModelError, match=r"layer 'fc': a blob of shape \(3,\) holds 2 values"):
        read(weights=net.SerializeToString())


def test_weights_of_training_layers_are_passed_over():
    np.testing.assert_equal(run(weights=caffemodel(BLOBS | {"auxiliary": [noise(5)]})), run())


def test_weights_may_be_halves_doubles_or_in_the_definition():
    text, net = definition((1, 2), layer("Scale", "scale_param { bias_term: true }")), net_message()()
    stored = net.layer.add(name=b"y")
    stored.blobs.add(raw_data_type=2, raw_data=np.float16([0.5, 3]).tobytes()).shape.dim.append(2)
    stored.blobs.add(double_data=[np.float64([1, 2]).tobytes()]).shape.dim.append(2)
    assert weldnn.load(text, net.SerializeToString(), device="cpu").run([[4, 4]])["y"].tolist() == [[3, 14]]
    text = definition((1, 2), layer("Scale", "blobs { shape { dim: 2 } data: [0.5, 3] }"))
    assert weldnn.load(text, device="cpu").run([[4, 4]])["y"].tolist() == [[2, 12]]


def test_random_weights_must_be_asked_for_and_are_seeded():
    with pytest.raises(ModelError, match=r':3: .*weights="random"'):
        read(weights=None)
    np.testing.assert_equal(run(weights="random"), run(weights="random"))


def test_assigned_blobs_fill_gaps_and_may_lack_the_bias():
    partial = caffemodel({"conv": BLOBS["conv"]})
    listed = caffe.layers(Source.open(NET.encode()), Source.open(partial))
    assert {found.name: len(found.blobs) for found in listed} == {"conv": 2, "relu": 0, "pool": 0, "fc": 0}
    graph = read(weights=partial, blobs={"fc": [BLOBS["fc"][0].astype(np.float64)]})
    assert_close(weldnn.load(graph, device="cpu").run(X)["out"], run()["out"] - BLOBS["fc"][1])
    with pytest.raises(ModelError, match="in the blobs assigned to it"):
        read(blobs={"fc": [noise(3, 15)]})
    with pytest.raises(ModelError, match="no layer named 'fc2'"):
        read(blobs={"fc2": []})


def test_a_blob_is_its_last_value_and_a_layer_its_own():
    results = run(outputs=["conv[0]", "conv", "relu"])
    before = results["conv[0]"]
    assert before.min() < 0
    np.testing.assert_equal(results["conv"], np.where(before < 0, before / 2, before))
    np.testing.assert_equal(results["relu"], results["conv"])


def test_layers_that_share_a_name_take_their_weights_in_turn():
    text = definition((1, 1), layer("Scale", tops="x", name="s"), layer("Bias", tops="x", name="s"))
    weights = caffemodel({"s": [[2.0]]}) + caffemodel({"s": [[5.0]]})
    assert weldnn.load(text, weights, device="cpu").run([[1.0]])["x"].item() == 7
    assert [found.name for found in caffe.layers(Source.open(text), None)] == ["s", "s_1"]


def test_a_dense_layer_fixes_the_size_but_not_the_batch():
    net = weldnn.load(NET.encode(), WEIGHTS, device="cpu")
    assert [net.run(noise(n, 2, 6, 6))["out"].shape for n in (0, 5)] == [(0, 3), (5, 3)]
    with pytest.raises(weldnn.InputError, match=r":19: .*'fc'.*the input size is fixed"):
        net.run(noise(1, 2, 8, 8))


HOSTILE = [
    "0",
    "-1",
    "1",
    "7",
    "-5",
    "65536",
    "2147483647",
    "9" * 30,
    "1e38",
    "1e-45",
    "-inf",
    "{",
    "}",
    '""',
    "[]",
    "é",
]


def damage(text, rng):
    words = re.findall(r'"[^"]*"|[\w.-]+|\s+|.', text)
    numbers = [i for i, word in enumerate(words) if word[-1].isdigit()]
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(words))
        match rng.randrange(8):
            case 0:
                words[at] = ""
            case 1:
                words[at] = rng.choice(words + HOSTILE)
            case 2:
                words[at] = "".join(words[at : at + 12]) + words[at]
            case _:
                words[rng.choice(numbers)] = rng.choice(HOSTILE[:10])
    return "".join(words)


def outcome(text, weights):
    try:
        read(text, weights)
    except ModelError as error:
        assert re.match(r"net\.(prototxt|caffemodel)", str(error)), text
        return "refused"
    return "read"


@pytest.mark.filterwarnings("error")
def test_damaged_definitions_are_read_or_refused_cleanly():
    rng = random.Random(0)
    texts = [case.text for case in AGAINST_OPENCV + AGAINST_FORMULAS]
    texts += [NET.encode(), OLD_NET.encode(), segnet(10, 11), detector(DETECTORS[0])[0], roi_pooling()[0]] * 4
    outcomes = {
        outcome(damage(text.decode(), rng), weights)
        for text, weights in ((text, caffemodel(random_blobs(text))) for text in texts)
        for _ in range(20)
    }
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("error")
def test_damaged_weights_are_read_or_refused_cleanly():
    rng, outcomes = random.Random(0), set()
    for old_form in [False, True] * 200:
        weights = bytearray(caffemodel(BLOBS, old_form))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(weights))
            weights[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(1)
        outcomes.add(outcome(NET, bytes(weights)))
    assert outcomes == {"read", "refused"}


def test_random_weights_cannot_exhaust_memory():
    with pytest.raises(ModelError, match="random weights"):
        read(NET.replace("num_output: 3", "num_output: 2000000000"), "random")
