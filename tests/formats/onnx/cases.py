"""Checks ONNX's own node cases. `python -m tests.formats.onnx.cases DEVICE` checks them on every core, and counts."""

import argparse
import functools
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.formats.onnx import expected
from tests.formats.onnx.models import assert_close, run_onnxruntime
from weldnn import ModelError, onnx_backend

VERSION = tuple(map(int, onnx.__version__.split(".")[:2]))


@functools.cache
def load():
    """By name. They take seconds to generate."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def expectation(name, device):
    model, on_gpu = load()[name].model, device != "cpu"
    if expected.refusal(name, model):
        return "refused"
    if on_gpu and expected.needs_float64(name, model):
        return "refused for float64"
    if expected.RANDOM.fullmatch(name):
        return "random"
    if name in expected.DISPUTED and expected.DISPUTED[name](VERSION):
        return "follow onnxruntime"
    if expected.ROUNDED.fullmatch(name) or (on_gpu and expected.ROUNDED_ON_GPU.fullmatch(name)):
        return "within two roundings"
    return "pass"


def arrays(values):
    """A sequence stays a list."""
    values = (numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values)
    return [arrays(v) if isinstance(v, list) else np.asarray(v) for v in values]


def _pairs(results, answers):
    for result, wanted in zip(results, answers, strict=True):
        assert isinstance(result, list) == isinstance(wanted, list)
        yield from _pairs(result, wanted) if isinstance(wanted, list) else [(result, wanted)]


def _check_answers(case, device, rounded=False):
    prepared = onnx_backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for result, wanted in _pairs(prepared.run(arrays(inputs)), arrays(outputs)):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            if expected.RANDOM.fullmatch(case.name.removeprefix("test_")):
                assert np.isin(result, (0, 1)).all()
            elif wanted.dtype.name == "bfloat16":  # ONNX's own runner allows the same.
                np.testing.assert_allclose(np.float32(result), np.float32(wanted), max(case.rtol, 2**-6), case.atol)
            elif wanted.dtype.kind == "f":
                atol = 2 * np.finfo(wanted.dtype).eps if rounded else case.atol
                np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=atol)
            else:
                np.testing.assert_array_equal(result, wanted)


def _check(name, device):
    case = load()[name]
    match outcome := expectation(name, device):
        case "refused" | "refused for float64":
            with pytest.raises(ModelError, match=expected.refusal(name, case.model) or "float64 is not supported"):
                onnx_backend.prepare(case.model, device)
        case "follow onnxruntime":
            with pytest.raises(AssertionError):
                _check_answers(case, device)
            feeds = dict(zip((x.name for x in case.model.graph.input), arrays(case.data_sets[0][0]), strict=True))
            assert_close(onnx_backend.run_model(case.model, feeds, device), run_onnxruntime(case.model, feeds))
        case _:
            _check_answers(case, device, rounded=outcome != "pass")


def failures(names, device):
    """For each of these cases that is not as `expectation` says, what happened."""
    found = {}
    for name in names:
        try:
            _check(name, device)
        except (Exception, pytest.fail.Exception) as error:
            found[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return found


def _batches(names, size=4):
    """Neighbours share kernels. They are spread out in time, so that workers seldom compile the same one at once."""
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    return [batch for turn in range(8) for batch in batches[turn::8]]


def _work(device, names):
    return names, failures(names, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "interpret", "cuda"])
    parser.add_argument("pattern", nargs="?", default="", help="for the names of the cases")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long, and count what is done")
    given, start = parser.parse_args(), time.monotonic()
    names = [name for name in load() if re.search(given.pattern, name)]

    # Workers are forked with the cases and the compiler in place, before anything opens the GPU.
    import weldnn.devices.cuda  # noqa: F401

    os.environ["WELDNN_JOBS"] = "1"
    counts, batches = Counter(), _batches(names)
    with multiprocessing.get_context("fork").Pool(given.jobs) as pool:
        results = pool.imap_unordered(functools.partial(_work, given.device), batches)
        for _ in batches:
            try:
                done, failed = results.next(max(start + given.seconds - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                counts["NOT RUN"] = len(names) - counts.total()
                break
            counts.update("FAILED" if name in failed else expectation(name, given.device) for name in done)
            for name, reason in failed.items():
                print(f"{name}: {reason}", flush=True)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(
        f"{len(names)} cases of onnx {onnx.__version__} on {given.device}, {time.monotonic() - start:.0f} s: {summary}"
    )
    sys.exit(bool(counts["FAILED"] or counts["NOT RUN"]))


if __name__ == "__main__":
    main()
