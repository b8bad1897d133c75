import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from weldnn.cli.options import parse_shapes


def inner(x):
    return np.stack([x[:, 0] + x[:, 1], x[:, 0] - x[:, 1], -2 * x[:, 0]], 1)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def test_results_are_saved_and_summarised(command, x, device):
    done = command(f"run conv.onnx x.npy --device {device} --output out --json")
    y = np.maximum(inner(x), 0)
    assert done.status == 0
    np.testing.assert_array_equal(np.load("out/x.npz")["y"], y)
    summary = {"dtype": "float32", "shape": [1, 3, 4, 4], "min": 0, "mean": y.mean(dtype=float), "max": 32}
    outputs = {"y": summary | {"not_finite": 0}}
    assert done.records == [{"input": "x.npy", "device": device, "saved": "out/x.npz", "outputs": outputs}]


def test_without_output_it_prints_a_table_and_writes_nothing(command):
    before = set(os.listdir())
    assert command("run conv.onnx x.npy -d cpu").out.splitlines()[-1].split()[:2] == ["y", "float32[1,3,4,4]"]
    assert set(os.listdir()) == before


def test_an_inner_tensor_goes_to_a_npy_file(command, x):
    assert command("run conv.onnx x.npy -d cpu --tensor inner --keep-fp32 inner -o new/inner.npy").status == 0
    np.testing.assert_array_equal(np.load("new/inner.npy"), inner(x))


def test_shape_overrides_the_declared_size(command):
    np.save("large.npy", np.ones((1, 2, 5, 6)))
    assert command("run conv.onnx large.npy -d cpu").refused("--shape can override")
    done = command("run conv.onnx large.npy -d cpu --shape 1x2x5x6 --json")
    assert done.records[0]["outputs"]["y"]["shape"] == [1, 3, 5, 6]


def test_several_inputs_and_outputs(command):
    np.savez("both.npz", b=[0, 4], a=[1, 2])
    done = command("run pair.onnx both.npz -d cpu -o y.npz --json")
    assert {k: v.tolist() for k, v in np.load("y.npz").items()} == {"file": [1, 6], "ratio": [np.inf, 0.5]}
    ratio = done.records[0]["outputs"]["ratio"]
    assert (ratio["max"], ratio["not_finite"]) == (0.5, 1)
    assert command("run pair.onnx both.npz -d cpu -o y.npy").refused("--tensor")
    assert command("run pair.onnx x.npy -d cpu").refused("x.npy: the model has inputs ['a', 'b']: give a .npz file")


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: saved(np.save, x.astype(np.float64)),
        lambda x: saved(np.save, x.astype(np.int8)),
        lambda x: saved(np.save, x.astype(">f4")),
        lambda x: saved(np.save, np.asfortranarray(x)),
        lambda x: saved(np.savez, x),
        lambda x: saved(np.savez_compressed, x=x),
    ],
    ids=["float64", "int8", "big-endian", "fortran", "unnamed", "compressed"],
)
def test_every_way_to_save_an_array_gives_the_same(command, x, encode):
    Path("my [input].bin").write_bytes(encode(x))
    assert command("run conv.onnx -d cpu -o y.npy", "my [input].bin").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), np.maximum(inner(x), 0))


def other_archive(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("model/data.pkl", b"data")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"1,2,3\n", "this is not a .npy or .npz file"),
        (saved(np.save, np.ones(99))[:-9], "cannot read the array"),
        (saved(np.save, np.ones(99))[:40], "cannot read the array"),
        (saved(np.savez, np.ones(99))[:-30], "cannot read the array"),
        (saved(other_archive), "this archive is not a .npz file"),
        (saved(np.save, np.ones((2, 4, 4))), "input x: float32[n,2,4,4] cannot take shape (2, 4, 4)"),
        (saved(np.save, np.array(["a"])), "input 'x' holds <U1 values"),
        (saved(np.savez, z=np.ones(1)), "the model has no input 'z'"),
    ],
    ids=["missing", "empty", "text", "cut", "cut header", "cut npz", "zip", "rank", "strings", "name"],
)
def test_a_bad_file_is_reported_and_the_rest_go_on(command, content, message):
    if content is not None:
        Path("bad.npy").write_bytes(content)
    done = command("run conv.onnx bad.npy x.npy -d cpu -o out --json")
    assert done.refused(f"bad.npy: {message}")
    assert [message in record.get("error", "") for record in done.records] == [True, False]
    assert os.listdir("out") == ["x.npz"]


class Telltale:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(command, save):
    Path("objects.npy").write_bytes(saved(save, np.array([Telltale()])))
    assert command("run conv.onnx objects.npy -d cpu").refused("never unpickled")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("output", [".", "x.npz", "new/../x.npz", "symbolic.npz", "hard.npz", "here"])
def test_an_input_is_never_overwritten(command, x, output):
    np.savez("x.npz", x)
    os.symlink("x.npz", "symbolic.npz")
    os.link("x.npz", "hard.npz")
    os.symlink(".", "here")
    before = Path("x.npz").read_bytes()
    assert command(f"run conv.onnx x.npz -d cpu -o {output}").refused("would overwrite the input x.npz")
    assert Path("x.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx x.npy", "missing.onnx: cannot read the model"),
        ("x.npy conv.onnx", "x.npy: this is not an ONNX model"),
        ("conv.onnx .", ".: the folder holds no photos or videos"),
        ("conv.onnx x.npy --weights random", "--weights must be left out"),
        ("conv.onnx x.npy --device gpu", "device 'gpu' is none of"),
        ("conv.onnx x.npy --precision half", "precision 'half' is none of"),
        ("conv.onnx x.npy --tensor iner", "did you mean 'inner'"),
        ("conv.onnx x.npy --keep-fp32 nothing", "--keep-fp32: the model has no layer"),
        ("conv.onnx x.npy --tune", "--tune needs --shape"),
        ("conv.onnx x.npy --shape 1x-2", "is not a shape"),
        ("conv.onnx x.npy --shape 1x2", "another rank"),
        ("conv.onnx x.npy --shape 1x2x4x4 --shape 2x2x4x4", "once for each input"),
        ("conv.onnx x.npy other/x.npy -o out", "both x.npy and other/x.npy"),
        ("conv.onnx x.npy z.npy -o y.npz", "give a folder"),
        ("conv.onnx x.npy -o pair.onnx", "neither a folder nor"),
        ("conv.onnx x.npy -o pair.onnx/y.npz", "pair.onnx/y.npz: cannot write the results"),
    ],
)
def test_a_wrong_argument_gets_one_line(command, arguments, message):
    done = command(f"run --device cpu {arguments}")
    assert done.refused(message), done.err


def test_shapes_as_people_type_them():
    for text in "1x3x8", "1,3,8", "(1, 3, 8)", "[1,3,8]", "1 3 8", "1X3X8", "1×3×8":
        assert parse_shapes([text]) == (1, 3, 8)
    assert parse_shapes(["input:0=2x2", "a=b=4"]) == {"input:0": (2, 2), "a=b": (4,)}


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_once_and_goes_on(command):
    done = python("-m", "weldnn", "run", "conv.onnx", "x.npy")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "x.npy on cpu")
    assert done.stderr.startswith("weldnn: warning: ")
    assert len(done.stderr.splitlines()) == 1


def test_imports_stay_light():
    listing = "print(sorted({'typer', 'rich', 'triton', 'onnx', 'torch'} & set(sys.modules)))"
    done = python("-c", f"import sys, weldnn; {listing}; import weldnn.cli; {listing}")
    assert done.stdout.splitlines() == ["[]", "['rich', 'typer']"]
