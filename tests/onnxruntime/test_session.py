"""Sessions, their options and their errors, beside onnxruntime's."""

import json
import pickle
import queue
from pathlib import Path

import numpy as np
import onnx
import pytest

import weldnn
from tests.formats.onnx.models import parse
from tests.net.support import python
from weldnn import onnxruntime as ours
from weldnn.onnxruntime import _providers, _session

TENSORRT, CUDA, CPU = ours.get_all_providers()
MODEL = parse("""g (float[n,2] x, float[2] w, int64[1,?] u) => (float[n,2] y, int64[1,?] z) <float[2] w = {1, 2}> {
    y = Add(x, w)  z = Neg(u) }""")
MODEL.producer_name, MODEL.doc_string = "a test", "adds"
onnx.helper.set_model_props(MODEL, {"names": "cat"})
BYTES = MODEL.SerializeToString()
FEEDS = {"x": np.float32([[1, 2], [3, 4]]), "u": np.int64([[5]])}


@pytest.fixture(scope="module")
def theirs():
    module = pytest.importorskip("onnxruntime")
    module.set_default_logger_severity(4)
    return module


@pytest.fixture
def loads(monkeypatch):
    """The device and precision of each network that is loaded."""
    seen = []
    monkeypatch.setattr(_session, "load", lambda graph, **k: seen.append((*k.values(),)) or weldnn.load(graph, **k))
    return seen


def session(ort, model=BYTES, options=None):
    return ort.InferenceSession(model, options, providers=[CPU])


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def signature(ort):
    s = session(ort)
    meta = {name: getattr(s.get_modelmeta(), name) for name in ours.ModelMetadata.__annotations__}
    args = s.get_inputs(), s.get_outputs(), s.get_overridable_initializers()
    return [*map(described, args), meta, s.get_providers(), s.get_provider_options(), s.end_profiling()]


def runs(ort):
    s, w = session(ort), np.float32([7, 8])
    calls = (None, FEEDS), (["z", "y"], FEEDS), ([], FEEDS | {"x": [[1, 2]]}), (["y"], FEEDS | {"w": w}), (None, FEEDS)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
    results = [s.run(*call, run_options=ort.RunOptions()) for call in calls] + [s.run(None, values)]
    results.append([value.numpy() for value in s.run_with_ort_values(["y"], values)])
    return [(type(one), [(y.dtype, y.tolist()) for y in one]) for one in results]


def fixed_sizes(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    s = session(ort, parse("g (float[n,2] x) => (float[a,?] y) { y = Relu(x) }").SerializeToString(), options)
    return described(s.get_inputs() + s.get_outputs())


def defaults(ort):
    names = {kind: [n for n in dir(getattr(ours, kind)) if n[0] != "_"] for kind in ("SessionOptions", "RunOptions")}
    found = [getattr(getattr(ort, kind)(), name) for kind in names for name in names[kind]]
    enums = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED, ort.ExecutionMode.ORT_PARALLEL, ort.ExecutionOrder.DEFAULT
    return [x if isinstance(x, str) else int(x) for x in (*found, *enums) if not callable(x)]


@pytest.mark.parametrize("script", [signature, runs, fixed_sizes, defaults])
def test_a_script_sees_the_same(theirs, script):
    assert script(ours) == script(theirs)


def unknown(operator):
    return parse(f"g (float[2] x) => (float[2] y) {{ y = {operator}(x) }}", domains=["v"]).SerializeToString()


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    session(ort).run(None, FEEDS, options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ort: session(ort, "missing.onnx"), "missing.onnx: cannot read"),
        (lambda ort: session(ort, b"junk"), "not an ONNX model"),
        (lambda ort: session(ort, 3), "not int"),
        (lambda ort: session(ort, unknown("v.Odd")), "v.Odd"),
        (lambda ort: session(ort, unknown("Odd")), "Odd"),
        (lambda ort: session(ort).run(None, {}), r"\['x', 'u'\] are missing"),
        (lambda ort: session(ort).run(["k"], FEEDS), "no output 'k'"),
        (lambda ort: session(ort).run(None, FEEDS | {"k": FEEDS["x"]}), "no input 'k'"),
        (lambda ort: session(ort).run(None, FEEDS | {"x": np.ones((1, 2))}), r"'x' is tensor\(double\)"),
        (lambda ort: session(ort).run(None, FEEDS | {"x": FEEDS["x"][0]}), r"cannot take shape \(2,\)"),
        (lambda ort: session(ort).run(None, FEEDS | {"u": np.int64([[1], [2]])}), r"cannot take shape \(2, 1\)"),
        (lambda ort: session(ort).run(None, FEEDS | {"x": "a"}), "must be an array"),
        (lambda ort: session(ort).io_binding().bind_cpu_input("k", FEEDS["x"]), "no input 'k'"),
        (lambda ort: (s := session(ort)).run_with_iobinding(s.io_binding()), "no output is bound"),
        (lambda ort: ort.SessionOptions().get_session_config_entry("k"), "no entry 'k'"),
        (terminated, "terminate"),
    ],
)
def test_an_error_is_onnxruntimes_and_weldnns(theirs, call, message):
    with pytest.raises(Exception) as expected:
        call(theirs)
    with pytest.raises(expected.type, match=message) as caught:
        call(ours)
    namesake = getattr(ours.capi.onnxruntime_pybind11_state, expected.typename, weldnn.WeldnnError)
    assert isinstance(caught.value, namesake) and isinstance(caught.value, weldnn.WeldnnError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "forced", "place", "named"),
    [
        ((), {}, ("cuda:0", "fp32"), [CUDA, CPU]),
        (([CPU],), {}, ("cpu", "fp32"), [CPU]),
        (([CPU, CUDA],), {}, ("cpu", "fp32"), [CPU]),
        (([(CUDA, {"use_tf32": 1, "cudnn_conv_algo_search": "DEFAULT"})],), {}, ("cuda:0", "tf32"), [CUDA, CPU]),
        (([TENSORRT, CUDA], [{"trt_fp16_enable": True}, {}]), {}, ("cuda:0", "fp16"), [TENSORRT, CUDA, CPU]),
        (([(TENSORRT, {"trt_fp16_enable": "0", "trt_int8_enable": False})],), {}, ("cuda:0", "fp32"), [TENSORRT, CPU]),
        (([CPU],), {"device": "cuda", "precision": "bf16"}, ("cuda", "bf16"), [CUDA, CPU]),
        (([CUDA],), {"device": "cpu"}, ("cpu", "fp32"), [CPU]),
    ],
)
def test_providers_choose_the_device_and_precision(stand_in, loads, monkeypatch, arguments, forced, place, named):
    monkeypatch.setattr(_providers, "FORCED", _providers.FORCED | forced)
    assert ours.InferenceSession(BYTES, None, *arguments).get_providers() == named and loads == [place]
    assert (ours.get_device(), ours.get_available_providers()) == ("GPU", [TENSORRT, CUDA, CPU])


def test_a_missing_gpu_is_an_error_or_a_warning(stand_in, monkeypatch):
    with pytest.raises(RuntimeError, match="there is no GPU 3"):
        ours.InferenceSession(BYTES, providers=[(CUDA, {"device_id": 3}), CPU])

    def no_gpu(index):
        raise weldnn.DeviceError("there is no driver")

    monkeypatch.setattr("weldnn.runtime.gpu.Gpu.get", no_gpu)
    with pytest.warns(RuntimeWarning, match="runs on the CPU: there is no driver"):
        assert ours.InferenceSession(BYTES, providers=[CUDA, CPU]).get_providers() == [CPU]
    with pytest.raises(weldnn.DeviceError, match="there is no driver"):
        ours.InferenceSession(BYTES, providers=[CUDA, CPU], enable_fallback=False)
    with pytest.warns(UserWarning, match=r"no provider 'CudaExecutionProvider'.*did you mean .*'CUDA"):
        ours.InferenceSession(BYTES, providers=["CudaExecutionProvider"])
    assert (ours.get_device(), ours.get_available_providers()) == ("CPU", [CPU])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.InferenceSession(BYTES, providers=[(TENSORRT, {"trt_int8_enable": 1})]), "would change results"),
        (lambda: ours.InferenceSession(BYTES, providers=[(CUDA, {"device": 1})]), "did you mean 'device_id'"),
        (lambda: ours.InferenceSession(BYTES, providers=[(CUDA, {"device_id": -1})]), "whole number"),
        (lambda: ours.InferenceSession(BYTES, None, [CUDA, CPU], [{}]), "one dict for each"),
        (lambda: ours.SessionOptions().add_initializer("w", None), "does not offer SessionOptions.add_initializer"),
        (lambda: ours.SessionOptions().register_custom_ops_library("x.so"), "register_layer"),
        (lambda: ours.SessionOptions().add_session_config_entry("optimization.enable_gelu_approximation", "1"), "gelu"),
        (lambda: ours.LoraAdapter, "does not offer LoraAdapter"),
        (lambda: ours.patch(precision="half"), "precision 'half'"),
        (lambda: ours.patch(device="gpu"), "device 'gpu'"),
    ],
)
def test_what_is_not_offered_is_refused(call, message):
    with pytest.raises(weldnn.InputError, match=message):
        call()


def test_running_aside_and_profiling(tmp_path):
    options, done = ours.SessionOptions(), queue.Queue()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with pytest.warns(UserWarning, match="a copy of the model"):
        s = session(ours, BYTES, options)
    s.run_async(["z"], FEEDS, lambda *given: done.put(given), "mine")
    assert done.get(timeout=60) == ([[[-5]]], "mine", "")
    s.run_async(["k"], FEEDS, lambda *given: done.put(given), None)
    assert "no output 'k'" in done.get(timeout=60)[2]
    assert [event["name"] for event in json.loads(Path(s.end_profiling()).read_text())] == ["y", "z"]
    assert session(ours, tmp_path / "saved.onnx").run(["z"], FEEDS) == [[[-5]]]


PATCHED = """
import importlib.metadata, sys
if sys.argv[2] == "installed":
    from onnxruntime import InferenceSession
else:
    from importlib.machinery import PathFinder
    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *more: None if name.startswith("onnxruntime") else find(name, *more)
import weldnn
weldnn.onnxruntime.patch()
weldnn.onnxruntime.patch("cpu")
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert globals().get("InferenceSession", ort.InferenceSession) is weldnn.onnxruntime.InferenceSession
assert importlib.metadata.version("onnxruntime-gpu") and ort.__version__
print(ort.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider"]).run(["z"], {"x": [[1, 2]], "u": [[5]]})[0])
try:
    ort.InferenceSession("missing.onnx")
except NoSuchFile as error:
    print(isinstance(error, ort.capi.onnxruntime_pybind11_state.NoSuchFile))
"""


@pytest.mark.parametrize("onnxruntime", ["installed", "missing"])
def test_patch_serves_an_unchanged_program(request, tmp_path, onnxruntime):
    if onnxruntime == "installed":
        request.getfixturevalue("theirs")
    (tmp_path / "m.onnx").write_bytes(BYTES)
    assert python(PATCHED, tmp_path / "m.onnx", onnxruntime).split() == ["[[-5]]", "True"]
