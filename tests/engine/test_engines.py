"""Saved engines, and `weldnn build`."""

import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weldnn
from tests import networks
from tests.harness import Case
from tests.net.support import SHAPE, assert_mixed, frame, mixer, python
from weldnn import InputError, ModelError
from weldnn.engine import file, names, records
from weldnn.graph.op import Composite
from weldnn.plan.plan import Descriptor, FaultFlag, Pointer, Scalar

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WITHOUT_TRITON = """
import sys, warnings
sys.modules["triton"] = None
warnings.simplefilter("error", RuntimeWarning)
import numpy as np, weldnn
engine, device, folder = sys.argv[1:]
with weldnn.load(engine, device=device) as net:
    feeds = dict(np.load(f"{folder}/x.npz"))
    np.savez(f"{folder}/y.npz", **net.run(feeds))
    np.savez(f"{folder}/mapped.npz", **next(net.map([feeds])))
assert not {"onnx", "torch", "weldnn.kernels", "weldnn.compiler.planner"} & set(sys.modules)
if device == "cuda":
    warnings.simplefilter("ignore")
    try:
        weldnn.load(engine, device=device, precision="bf16")
    except weldnn.DeviceError as error:
        print(error)
"""


@pytest.fixture
def engine(tmp_path, cpu_or_gpu):
    with weldnn.load(mixer(), device=cpu_or_gpu, shapes=[SHAPE]) as net:
        net.save(tmp_path / "mixer.weldnn")
    return tmp_path / "mixer.weldnn"


on_a_gpu = pytest.mark.parametrize("cpu_or_gpu", ["stand-in", "cuda"], indirect=True)


@pytest.mark.parametrize("tune", [False, True])
def test_the_same_bits_in_a_process_that_cannot_import_triton(fast_device, tmp_path, tune):
    case = Case(lambda t: t.activation(t.x(64, 256) * t.w(1, 256), "tanh") if tune else networks.branches(t, 28))
    with weldnn.load(case.free, device=fast_device, precision="fp16", tune=tune) as net:
        net.save(tmp_path / "e")
        expected = net.run(case.feeds)
    np.savez(tmp_path / "x.npz", **case.feeds)
    printed = python(WITHOUT_TRITON, tmp_path / "e", fast_device, tmp_path, WELDNN_CACHE_DIR=tmp_path / "none")
    for name in "y.npz", "mapped.npz":
        with np.load(tmp_path / name) as results:
            assert {k: y.tobytes() for k, y in results.items()} == {k: y.tobytes() for k, y in expected.items()}
    assert ("needs Triton" in printed) == (fast_device == "cuda")


def test_a_plan_comes_back_whole(tmp_path):
    plan = Case(lambda t: networks.resnet50(t, 8)).plan("fp16")
    launch = plan.launches[0]
    rare = Descriptor(Pointer(0, 16), "fp16", (4, 8), (8, 1)), FaultFlag(0), Scalar("fp32", float("-inf"))
    plan = replace(plan, launches=(*plan.launches, replace(launch, arguments=rare)), faults=("bad index",))
    with file.writing(tmp_path / "e") as writer:
        writer.table["plan"] = records.encode(plan, writer)
    reader = file.Reader(tmp_path / "e")
    assert records.Decoder(reader)(reader.table["plan"]) == plan


def test_it_describes_itself_and_can_be_saved_again(engine, cpu_or_gpu):
    original = weldnn.load(mixer(), device="cpu")
    with weldnn.load(engine.read_bytes(), device=cpu_or_gpu) as net:
        assert (net.inputs, net.outputs, net.metadata) == (original.inputs, original.outputs, {"classes": "cat,dog"})
        net.save(engine)
    with weldnn.load(engine, device=cpu_or_gpu) as net:
        assert_mixed(net.run(frame()), frame())


def test_it_runs_on_the_cpu_with_any_outputs(engine):
    results = weldnn.load(engine, device="cpu", outputs=["mixed", "z"]).run(frame())
    assert_array_equal(results["mixed"] + 1, results["z"])
    assert_mixed(weldnn.load(engine, device="cpu").run(frame()), frame())


@on_a_gpu
def test_a_new_shape_is_planned_from_the_graph_though_the_file_is_gone(engine, cpu_or_gpu):
    x = frame(0, (3, *SHAPE[1:]))
    with weldnn.load(engine, device="cuda") as net:
        engine.unlink()
        with pytest.warns(RuntimeWarning, match="no plan for this input"):
            assert_mixed(net.run(x), x)
        assert_mixed(net.run(frame()), frame())


def edit(engine, change):
    """Changes the table, and keeps the checksums right."""
    reader = file.Reader(engine)
    with file.writing(engine) as writer:
        for piece in reader.table["pieces"]:
            writer.add(reader.read(piece))
        writer.table = reader.table
        change(writer.table)


@on_a_gpu
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"arch": 75, "name": "Tesla T4"}, {}, r"built for Tesla T4 \(sm_75\), and this is"),
        ({"layout": 0}, {}, "another release"),
        (None, {}, "holds no GPU plan"),
        ({}, {"precision": "tf32"}, "is in fp32, not tf32"),
        ({}, {"keep_fp32": ["mix"]}, "other outputs or float32 layers"),
    ],
)
def test_it_is_rebuilt_with_a_message(engine, cpu_or_gpu, change, arguments, message):
    edit(engine, lambda table: table.update(gpu=None if change is None else table["gpu"] | change))
    with pytest.warns(RuntimeWarning, match=f"mixer.weldnn: .*{message}.* rebuilt from its graph") as warned:
        net = weldnn.load(engine, device="cuda", **arguments)
    with net:
        assert_mixed(net.run(frame()), frame())
    assert [warning.filename for warning in warned if warning.category is RuntimeWarning] == [__file__]


def test_any_changed_byte_or_missing_end_is_noticed(engine, cpu_or_gpu):
    whole = engine.read_bytes()
    for at in [*range(40), *range(40, len(whole), len(whole) // 50), len(whole) - 1]:
        for damaged in whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole[:at]:
            engine.write_bytes(damaged)
            with pytest.raises(ModelError, match=r"^\S+mixer.weldnn: the .*(damaged|cut off|empty|upgrade it).*$"):
                weldnn.load(engine, device=cpu_or_gpu)


def test_a_later_format_asks_for_an_upgrade(engine, cpu_or_gpu):
    whole = engine.read_bytes()
    engine.write_bytes(whole[:8] + struct.pack("<I", file.FORMAT + 1) + whole[12:])
    with pytest.raises(ModelError, match=f"format {file.FORMAT + 1}.*upgrade"):
        weldnn.load(engine, device=cpu_or_gpu)


@pytest.mark.parametrize("name", ["os.system", "builtins.eval", "net.Net", "graph.core.difflib", "plan.__init__.x"])
def test_a_file_can_make_only_weldnns_own_records(tmp_path, name):
    weldnn.load(mixer(), device="cpu").save(engine := tmp_path / "e")
    edit(engine, lambda table: table.update(inputs=[{"class": name, "fields": {}}]))
    with pytest.raises(ModelError, match="which this weldnn does not have"):
        weldnn.load(engine, device="cpu")


@dataclass(frozen=True)
class Foreign(Composite):
    def expand(self, b, x):
        return x + 1


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    net, b = weldnn.load(mixer(), device="cpu"), weldnn.Builder()
    (path := tmp_path / "e").write_bytes(b"old")
    with pytest.raises(ModelError, match="Foreign that is not weldnn's own"):
        weldnn.load(b.build(b.apply(Foreign(), b.input("x", (2,)))), device="cpu").save(path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="e: cannot write the engine: No space left"):
        net.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_bad_arguments(tmp_path):
    net = weldnn.load(mixer(), device="cpu")
    for path, message in (tmp_path, "not an ordinary file"), (tmp_path / "no" / "e", "No such file"), (3, "a path"):
        with pytest.raises(InputError, match=message):
            net.save(path)
    net.save(tmp_path / "e")
    with pytest.raises(ModelError, match="holds its own weights"):
        weldnn.load(tmp_path / "e", "random", device="cpu")


def test_a_renamed_operator_is_migrated(tmp_path, monkeypatch):
    weldnn.load(mixer(), device="cpu").save(engine := tmp_path / "e")
    edit(engine, lambda table: table["inputs"][0].update({"class": "graph.old.Spec"}))
    monkeypatch.setitem(names.MIGRATIONS, "graph.old.Spec", lambda fields: ("graph.types.TensorSpec", fields))
    assert_mixed(weldnn.load(engine, device="cpu").run(frame()), frame())


def test_the_command_builds_an_engine_that_it_runs_in_its_own_precision(command, cpu_or_gpu):
    done = command(f"build conv.onnx -d {cpu_or_gpu} -p fp16 --no-tune --shape 1x2x4x4 --shape 3x2x4x4")
    plans = "1x2x4x4, 3x2x4x4, untuned" if cpu_or_gpu == "cuda" else "the graph only"
    assert (done.status, done.err) == (0, "") and "conv.weldnn" in done.out and plans in done.out
    assert weldnn.load("conv.weldnn", device="cpu").precision == "fp16"
    for model in "conv.weldnn", "conv.onnx -p fp16":
        done = command(f"run {model} x.npy -d {cpu_or_gpu} --output {model[5]}.npy")
        assert (done.status, done.err) == (0, "")
    assert Path("w.npy").read_bytes() == Path("o.npy").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("conv.onnx", "--tune needs --shape"),
        ("single.onnx -o single.onnx", "would overwrite"),
        ("single.onnx -o nowhere/e.weldnn", "folder is missing"),
        ("single.onnx -p fp8", "precision 'fp8'"),
        ("absent.onnx", "cannot read"),
    ],
)
def test_the_command_refuses_in_one_line(command, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert command(f"build {arguments} -d cpu").refused(message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_darknet_with_its_weights_becomes_one_file(data, tmp_path):
    (definition,) = data.rglob("yolo-fastest-1.1.cfg")
    (weights,) = data.rglob("yolo-fastest-1.1.weights")
    x = frame(0, (1, 3, 64, 96)) / 10
    net = weldnn.load(definition, weights, device="cpu")
    net.save(tmp_path / "e")
    saved = weldnn.load(tmp_path / "e", device="cpu")
    assert (saved.metadata, saved.inputs, saved.outputs) == (net.metadata, net.inputs, net.outputs)
    assert [y.tobytes() for y in saved.run(x).values()] == [y.tobytes() for y in net.run(x).values()]
