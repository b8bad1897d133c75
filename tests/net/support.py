"""Small networks that are exact on small whole numbers, and a way to run a script in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import weldnn

WEIGHTS = np.random.default_rng(0).integers(-2, 3, (8, 4)).astype(np.float32)
SHAPE = 2, 4, 4, 8
ROOT = Path(__file__).parents[2]
WAYS = {
    "run": lambda net, x: net.run(x),
    "out": lambda net, x: net.run(x, out={"y": np.empty((len(x), 8, 4, 8), np.float32)}),
    "map": lambda net, x: list(net.map([x + 1, x]))[1],
}


def mixer(shape=("n", *SHAPE[1:])):
    """A convolution, with its weights, and two outputs."""
    b = weldnn.Builder()
    with b.layer("mix"):
        y = b.name(b.conv(b.input("x", shape), WEIGHTS[..., None, None]), "mixed")
    return b.build({"y": b.activation(y, "relu"), "z": y + 1}, {"classes": "cat,dog"})


def frame(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).integers(0, 10, shape).astype(np.float32)


def assert_mixed(results, x):
    mixed = np.einsum("kc,nchw->nkhw", WEIGHTS, x)
    assert list(results) == ["y", "z"]
    assert_array_equal(results["y"], np.maximum(mixed, 0), strict=True)
    assert_array_equal(results["z"], mixed + 1, strict=True)


def doubler():
    """For arrays of any size."""
    b = weldnn.Builder()
    return b.build({"y": b.input("x", ("n", "m")) * 2})


def python(script, *arguments, status=0, **environment):
    """What a script prints. It must end with this status and no traceback. A variable set to None is removed."""
    install = sys.modules.get("tests.stand_in.install")  # Scripts import this file, and must not get Triton with it.
    if install and install.current:
        script = f"import pytest, {install.__name__} as stand_in; stand_in.install(pytest.MonkeyPatch())\n{script}"
    paths = [os.environ.get("PYTHONPATH"), str(Path(weldnn.__file__).parents[1]), str(ROOT)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout
