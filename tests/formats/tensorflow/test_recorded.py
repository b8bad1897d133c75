"""Both formats against TensorFlow's and LiteRT's recorded results; engines; and seeded damage to the same files."""

import os
import re
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import weldnn
from tests.formats.tensorflow.recorded import RECORDED
from weldnn import formats
from weldnn.formats.tensorflow.table import CONVERTERS
from weldnn.formats.tflite.operators import TRANSLATORS
from weldnn.graph.trace import DataDependentShape, specialize

HERE = Path(__file__).parent
LOOSER = {"network.weights": 0.01, "network.int8": 1, "network.uint8": 1, "network.int16": 2}
"""With 8-bit weights LiteRT also rounds each layer's input, which weldnn does not. Integers may round a step apart."""


def check(net, name):
    case = RECORDED[name]
    results = net.run(case.feeds)
    assert results.keys() == case.results.keys()
    for key, expected in case.results.items():
        assert (results[key].dtype, results[key].shape) == (expected.dtype, expected.shape), key
        np.testing.assert_allclose(results[key] * 1.0, expected, 1e-5, LOOSER.get(name, 1e-5), err_msg=key)


@pytest.mark.parametrize("name", RECORDED)
def test_a_case(name):
    check(weldnn.load(RECORDED[name].model, device="cpu"), name)


@pytest.mark.parametrize("name", ["network.pb", "network.int8"])
def test_a_network_in_kernels(name, kernel_device):
    with weldnn.load(RECORDED[name].model, device=kernel_device) as net:
        check(net, name)


@pytest.mark.parametrize("name", ["free_sizes.pb", "free_sizes.tflite"])
def test_sizes_change_between_runs(name):
    """From the second shape on, expansions that do not read sizes are replayed."""
    net = weldnn.load(RECORDED[name].model, device="cpu")
    for shape in (1, 4, 4, 3), (3, 2, 7, 3), (1, 3, 3, 3):
        assert (*shape[:3], 5) in [y.shape for y in net.run(np.ones(shape, np.float32)).values()]
    check(net, name)


@pytest.mark.parametrize("name", ["network.int8", "windows_of_tensorflow_alone.pb", "suppression.pb"])
def test_an_engine(name, tmp_path):
    weldnn.load(RECORDED[name].model, device="cpu").save(tmp_path / "m.weldnn")
    check(weldnn.load(tmp_path / "m.weldnn", device="cpu"), name)


def test_every_attribute_that_an_engine_may_hold_is_still_read():
    """Add a line to `attributes.txt` for a new operator. Never take a word out."""
    pinned = {words[0]: set(words[1:]) for words in map(str.split, (HERE / "attributes.txt").read_text().splitlines())}
    assert pinned == {name: set(converter.attributes) for name, converter in CONVERTERS.items()}


def test_the_manual_lists_every_operator():
    internal = {"AtrousConv", "DetectionRows", "FromBlob", "ToBlob", "SwapPairs", "FullyConnected", "Gelu", "HardSwish"}
    internal |= {"L2Normalization", "Prelu", "UnidirectionalSequenceLSTM", *TRANSLATORS.keys() - {"LRN"}}
    for page, names in ("tflite", set(TRANSLATORS)), ("tensorflow", CONVERTERS.keys() - internal):
        assert names <= set(re.findall(r"\w+", (HERE.parents[2] / "docs" / f"{page}.md").read_text()))


def damaged(model, random):
    data = bytearray(model)
    for at in random.integers(0, len(data), random.integers(1, 4)):
        choices = (
            random.bytes(1),
            bytes([data[at] ^ 1 << random.integers(8)]),
            b"\xff\xff\xff\x7f",
            b"\xff" * 4,
            bytes(4),
        )
        new = choices[random.integers(len(choices))]
        data[at : at + len(new)] = new
    return bytes(data)


def survives(data, suffix, folder, shapes):
    """Whether it is still a model. If not, the error names the file."""
    (path := folder / f"m{suffix}").write_bytes(data)
    start = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            graph = formats.read(path)
            specialize(graph, {name: spec.declared or shapes.get(name, (1,)) for name, spec in graph.specs.items()})
    except weldnn.ModelError as error:
        assert str(error).startswith(str(path))
        return False
    except DataDependentShape:
        pass
    finally:
        assert time.process_time() - start < 20, "it hangs"
    return True


@pytest.mark.parametrize("suffix", [".pb", ".tflite"])
def test_seeded_damage_gives_a_model_or_an_error(suffix, tmp_path):
    """WELDNN_TEST_SEEDS chooses the seeds."""
    first, last = map(int, os.environ.get("WELDNN_TEST_SEEDS", "0:200").split(":"))
    cases, outcomes = [case for name, case in RECORDED.items() if name.endswith(".pb") == (suffix == ".pb")], set()
    for seed in range(first, last):
        print("seed", seed)
        case = cases[seed % len(cases)]
        shapes = {name: x.shape for name, x in case.feeds.items()}
        outcomes.add(survives(damaged(case.model, np.random.default_rng(seed)), suffix, tmp_path, shapes))
    assert outcomes == {True, False}
