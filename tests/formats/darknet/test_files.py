"""Files as people save them, mistakes in them, and damage."""

import random
import re

import numpy as np
import pytest

import weldnn
from tests.formats.darknet.files import cfg, noise, seeded_weights, weights
from weldnn import ModelError, formats
from weldnn.formats import darknet
from weldnn.formats.source import Source

TEXT = cfg(
    """
    [convolutional] batch_normalize=1 filters=8 size=3 pad=1 activation=leaky
    [maxpool] size=2 stride=2
    [convolutional] filters=8 groups=2 size=1 activation=mish
    [shortcut] from=-2 activation=linear
    [upsample] stride=2
    [route] layers=-1,0
    [reorg] stride=2
    [convolutional] filters=12 size=1 activation=linear
    [yolo] mask=0,1 anchors=2,3,4,5,6,7 classes=1 num=3 jitter=.3 scale_x_y=1.1
    """
)
WEIGHTS = seeded_weights(TEXT)
X = noise(1, 3, 6, 8)


def boxes(model, stored=WEIGHTS):
    return weldnn.load(model, stored, device="cpu").run(X)["yolo_8"]


SAVED = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "tabs": lambda text: text.replace(b"\n", b"\t\n\t").replace(b"=", b"\t=\t"),
    "spaces": lambda text: text.replace(b"=", b" = ").replace(b",", b" ,  ").replace(b"[", b" [ "),
    "no-break spaces": lambda text: text.replace(b",", ",\u00a0".encode()),
    "trailing commas": lambda text: re.sub(rb"(\d)\n", rb"\1, \n", text),
    "comments": lambda text: b"# [yolo]\n; a=b\n\n" + text.replace(b"\n", b" # size=5\n"),
    "comments in another encoding": lambda text: "# 模型\n".encode("gbk") + text,
    "no last line end": bytes.rstrip,
    "whole numbers with a point": lambda text: text.replace(b"filters=8", b"filters=8.0"),
    "training options": lambda text: text.replace(b"[net]", b"[net]\nbatch=1\nbatch=64\nsteps=\npolicy=steps").replace(
        b"pad=1", b"pad=1\nstopbackward=1\nxnor=0"
    ),
    "a repeated line": lambda text: text.replace(b"pad=1", b"pad=1\npad=1"),
    "short names": lambda text: text.replace(b"[convolutional]", b"[conv]").replace(b"[net]", b"[network]"),
}


@pytest.mark.parametrize("variant", SAVED)
def test_saved_forms_give_the_same_result(variant):
    np.testing.assert_array_equal(boxes(SAVED[variant](TEXT)), boxes(TEXT))


@pytest.mark.parametrize("names", [("YOLO.CFG", "YOLO.WEIGHTS"), ("yolo.cfg.txt", "yolo.backup")])
def test_any_extension_in_any_folder(tmp_path, names):
    folder = tmp_path / "模型 é"
    folder.mkdir()
    for name, content in zip(names, (TEXT, WEIGHTS), strict=True):
        (folder / name).write_bytes(content)
    np.testing.assert_array_equal(boxes(folder / names[0], str(folder / names[1])), boxes(TEXT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width=8", "widht=8", "did you mean 'width'"),
        ("filters=12", "filtres=12", "did you mean 'filters'"),
        ("classes=1", "clases=1", "did you mean 'classes'"),
        ("groups=2", "Groups=2", "did you mean 'groups'"),
        ("activation=mish", "activation=mihs", "did you mean 'mish'"),
        ("activation=mish", "activation=", "unknown"),
        ("[maxpool]", "[maxpol]", "did you mean 'maxpool'"),
        ("[reorg]", "[lstm]", "not supported"),
        ("[reorg]", "[reorg", "expected `\\[section\\]`"),
        ("pad=1", "pad 1", "expected `\\[section\\]`"),
        ("pad=1", "binary=1", "not supported"),
        ("pad=1", "share_index=0", "only read earlier ones"),
        ("pad=1", "dontload=1", "not supported"),
        ("pad=1", "pad=1\npad=0", "another value"),
        ("jitter=.3", "yolo_point=left_top", "unknown"),
        ("jitter=.3", "nms_threshold=-1", "negative"),
        ("size=3", "size=three", "expected a number"),
        ("size=3", "size=2.5", "whole number"),
        ("size=3", "size=0", "whole number"),
        *(("pad=1", f"{key}=0", "whole number") for key in ("stride_x", "dilation", "groups")),
        ("size=3", "size=3,3", "one number"),
        ("height=6", "height=99999999999", "whole number"),
        ("scale_x_y=1.1", "scale_x_y=nan", "out of range"),
        ("scale_x_y=1.1", "scale_x_y=1,1", "one number"),
        ("groups=2", "groups=3", "does not divide"),
        ("from=-2", "from=-9", "earlier"),
        ("from=-2", "from=3", "earlier"),
        ("layers=-1,0", "layers=-1,1", "cannot join maps of 8x6 and 4x3"),
        ("mask=0,1", "mask=0,3", "only anchors 0 to 2"),
        ("anchors=2,3,4,5,6,7", "anchors=2,3,4,5", "needs 6 numbers"),
        ("[yolo]\nmask=0,1", "[yolo]\nmask=0", "need filters=6"),
        ("[route]\nlayers=-1,0", "[route]", "`layers` is missing"),
        ("[net]", "[conv]", r"must be \[net\]"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, old, new, message):
    path, text = tmp_path / "net.cfg", TEXT.decode()
    path.write_text(text.replace(old, new), newline="\r\n")
    line = text[: text.index(old)].count("\n") + 1
    with pytest.raises(ModelError, match=rf"^{re.escape(str(path))}:{line}: .*{message}"):
        formats.read(path, WEIGHTS)


def test_weights_are_needed_unless_random_ones_are_asked_for():
    with pytest.raises(ModelError, match=r"'conv_0' has no weights.*random"):
        formats.read(TEXT)
    assert [layer.name for layer in darknet.layers(Source.open(TEXT), None) if layer.blobs] == ["yolo_8"]


def test_weights_of_any_other_length_are_refused():
    for length in [*range(1, 30), *range(30, len(WEIGHTS), 97), len(WEIGHTS) - 4, len(WEIGHTS) - 1]:
        with pytest.raises(ModelError, match=r"header" if length < 16 else r"ends after.*layer \d"):
            formats.read(TEXT, WEIGHTS[:length])
    for extra in 1, 4, 4000:
        with pytest.raises(ModelError, match=f"{extra} bytes are left over"):
            formats.read(TEXT, WEIGHTS + bytes(extra))


@pytest.mark.parametrize(("index", "value", "message"), [(24, -1, "variance of layer 0"), (40, np.nan, "NaN")])
def test_impossible_weights_are_refused(index, value, message):
    values = np.frombuffer(WEIGHTS, "<f4", offset=20).copy()
    values[index] = value
    with pytest.raises(ModelError, match=message):
        formats.read(TEXT, weights(values))


@pytest.mark.parametrize(
    "layers",
    [
        "[conv] filters=1000000 size=999999 pad=1",
        "[conv] filters=100000 [conv] filters=100000",
        "[upsample] stride=1000 " * 4,
        "[dropout] " + "[route] layers=-1,-1 " * 80,
        "[conv] padding=1000000 dilation=1000000 size=3",
        "[maxpool] size=2 padding=50",
        "[yolo] classes=1000000 anchors=1,1",
        "[conv] filters=6 [yolo] classes=1 anchors=1,1 [conv]",
        "",
    ],
)
def test_impossible_networks_are_refused_before_memory_is_taken(layers):
    with pytest.raises(ModelError, match=r":\d+: "):
        formats.read(cfg(layers), "random")


def test_a_very_deep_network_needs_no_recursion():
    graph = formats.read(cfg("[maxpool] size=1 " * 1500 + "[conv] activation=linear"), "random")
    assert list(graph.outputs) == ["conv_1500"]


def damaged(rng):
    lines = TEXT.split(b"\n")
    for _ in range(rng.randint(1, 3)):
        i, j = rng.randrange(len(lines)), rng.randrange(len(lines))
        match rng.randrange(6):
            case 0:
                del lines[i]
            case 1:
                lines.insert(i, lines[j])
            case 2:
                lines[i] = lines[i][: rng.randint(0, 9)] + rng.randbytes(rng.randint(0, 4))
            case 3:
                lines.insert(i, f"[{rng.choice(list(darknet.READERS))}]".encode())
            case _:
                values = b"0 1 -1 2 3 7 -3 1e9 1e400 -0 0.5 1,2 , 99999999999999999999".split()
                lines[i] = lines[i].split(b"=")[0] + b"=" + rng.choice(values)
    return b"\n".join(lines)


def test_a_damaged_cfg_either_runs_or_gives_a_model_error():
    outcomes = []
    for seed in range(600):
        try:
            net = weldnn.load(damaged(random.Random(seed)), "random" if seed % 3 else WEIGHTS, device="cpu")
        except ModelError as error:
            outcomes.append(False)
            assert re.match(r"<(model|weights) buffer>", str(error)), seed
        else:
            outcomes.append(True)
            results = net.run(noise(*net.inputs[0].declared))
            assert results and all(result.size for result in results.values()), seed
    assert 20 < sum(outcomes) < 580


def test_random_bytes_are_never_a_model_or_its_weights():
    for seed in range(50):
        junk = random.Random(seed).randbytes(len(WEIGHTS))
        for model, stored in (TEXT, junk), (TEXT, WEIGHTS[:20] + junk[20:]), (b"[net]\n" + junk, WEIGHTS):
            with pytest.raises(ModelError):
                formats.read(model, stored)
