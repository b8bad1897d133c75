"""What calibration makes of a float model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import weldnn
from tests.calibration.models import Drawing, classifier, error, normal, rounded
from tests.formats.onnx.models import parse
from tests.pictures.models import noise
from weldnn.calibration.statistics import Statistics
from weldnn.compiler import planner
from weldnn.graph.evaluate import evaluate
from weldnn.graph.ops.conv import Conv
from weldnn.graph.options import Options
from weldnn.graph.scales import Grid
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.net import calibrating
from weldnn.net.measuring import program_for
from weldnn.passes import simplify
from weldnn.passes.calibrated import float_products
from weldnn.vision import Classifier

ROUNDED = ["stem", "pool", "reduce", "spatial", "expand", "depthwise", "pointwise", "join"]
X, SAMPLES = normal(1, 3, 8, 8), normal(16, 3, 8, 8, seed=2)


def load(graph, samples=SAMPLES, precision="int8", **options):
    return weldnn.load(graph, precision=precision, calibration=samples, **{"device": "cpu"} | options)


def exact(graph, x):
    return next(iter(evaluate(specialize(graph, {"x": x.shape}), {"x": x}, np.float64).values()))


def in_floats(net, graph, x):
    _, others = float_products(simplify(specialize(graph, {"x": x.shape})), net._options)
    return {node.names[0]: reason for node, reason in others}


@pytest.mark.parametrize(("precision", "least", "most"), [("int8", 3e-4, 0.02), ("fp8", 2e-3, 0.06)])
def test_every_device_computes_the_same_rounded_graph(device, precision, least, most):
    graph = classifier()
    scales = load(graph, precision=precision)._options.scales
    y, on_cpu = (load(graph, scales, precision, device=where).run(X)["y"] for where in (device, "cpu"))
    assert least < error(y, exact(graph, X)) < most
    assert error(y, on_cpu) < most / 2


def test_a_tensor_is_rounded_once_and_what_moves_it_keeps_its_grid():
    grids = rounded(load(classifier()), X)
    assert list(grids) == ROUNDED
    assert grids["stem"] == grids["pool"] and grids["expand"] == grids["pointwise"] == grids["join"]
    assert {name for name, (_, zero) in grids.items() if zero != -128} == {"reduce"}  # Its reader pads.


def test_weights_are_rounded_by_output_channel():
    convs = {n.name: n for n in program_for(load(classifier()), {"x": X}).graph.nodes if isinstance(n.op, Conv)}
    for name, node in convs.items():
        w = node.inputs[1].constant.array.reshape(node.inputs[1].shape[0], -1)
        steps = w / np.abs(w).max(1, keepdims=True) * 127
        assert (np.abs(steps - steps.round()).max() < 1e-3) == (name not in ("stem", "depthwise"))


def test_a_gpu_measures_what_the_cpu_does(gpu):
    b = Drawing()
    graph = b.build({"y": b.unit("last", b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16), 16, 16)})
    with load(graph, X, device=gpu) as net:
        ((scale, zero),), y = [(g.scale, g.zero) for g in net._options.scales.tensors.values()], net.run(X)["y"]
    assert (scale, zero) == pytest.approx(rounded(load(graph, X), X)["stem"], rel=5e-3)
    assert error(y, exact(graph, X)) < 0.02


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_the_kernels_find_the_same_cost_of_rounding(kernel_device, monkeypatch, precision):
    b, errors, measure = Drawing(), [], calibrating.Prober.error
    graph = b.build({"y": b.unit("last", b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16), 16, 16)})
    monkeypatch.setattr(calibrating.Prober, "error", lambda *given: errors.append(measure(*given)) or 0)
    load(graph, X, precision)
    on_cpu, opened = errors[0], calibrating.open_device
    monkeypatch.setattr(calibrating, "open_device", lambda _, options: opened(kernel_device, options))
    load(graph, X, precision)
    assert errors[-1] == pytest.approx(on_cpu, rel=0.2) and on_cpu > 1e-3


def test_an_engine_keeps_the_scales_for_any_shape(tmp_path):
    graph, wide = classifier(), normal(3, 3, 12, 20)
    (net := load(graph)).save(path := tmp_path / "q.weldnn")
    engine = weldnn.load(path, device="cpu")
    assert engine.precision == "int8" and rounded(engine, wide) == rounded(net, X)
    np.testing.assert_array_equal(engine.run(wide)["y"], net.run(wide)["y"])
    assert error(weldnn.load(path, device="cpu", precision="fp32").run(wide)["y"], exact(graph, wide)) < 1e-5
    with pytest.raises(weldnn.InputError, match="'fp8' needs typical inputs"):
        weldnn.load(path, device="cpu", precision="fp8")
    assert rounded(load(path, SAMPLES * 3), X)["stem"][0] > 2 * rounded(net, X)["stem"][0]


def test_a_saved_engine_of_the_first_release_with_scales_gives_its_answers():
    """Never write the file again. It fails if a change to `simplify` or to `keys_of` renames what the scales know."""
    with weldnn.load(Path(__file__).with_name("int8.weldnn"), device="cpu") as net:
        assert list(rounded(net, X)) == ROUNDED
        assert list(in_floats(net, net._programs.graph(), X)) == ["stem", "depthwise", "dense"]
        np.testing.assert_allclose(net.run(X)["y"][0, :4], [-1.5273, 0.7785, -1.7555, -1.707], atol=2e-4)


def test_a_model_that_runs_in_stages_is_calibrated_on_each_way_that_it_took():
    weights = ", ".join(map(str, normal(256).round(2)))
    text = f"""g (float[n,16,4,4] x) => (float[n,16,4,4] y) <float[16,16,1,1] w = {{{weights}}}, float zero = {{0}}> {{
        [first] a = Conv(x, w)  mean = ReduceMean<keepdims=0>(x)  bright = Greater(mean, zero)
        y = If(bright) <
            then_branch = t () => (float[n,16,4,4] b) {{ r = Relu(a)  [bright] b = Conv(r, w) }},
            else_branch = e () => (float[n,16,4,4] c) {{ s = Tanh(a)  [dark] c = Conv(s, w) }}> }}"""
    model, x = parse(text), normal(2, 16, 4, 4)
    net, floats = load(model, [x + 1]), weldnn.load(model, device="cpu")
    assert len(net._options.scales.layers) == 2 and len(load(model, [x + 1, x - 1])._options.scales.layers) == 3
    assert 1e-3 < error(net.run(x + 1)["y"], floats.run(x + 1)["y"]) < 0.03


def test_pictures_calibrate_a_pipeline(cpu_or_gpu, monkeypatch):
    """On a GPU, the five fill two batches."""
    monkeypatch.setattr("weldnn.pictures.calibrating._PIXELS", 3 * 64)
    b, pictures = Drawing(), noise(5, 9, 11, 3)
    x = b.unit("last", b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16), 16, 16)
    graph = b.build({"y": b.flatten(b.global_pool(x))})
    with Classifier(graph, device=cpu_or_gpu, precision="int8", calibration=pictures) as eight:
        assert list(eight._net._options.scales.layers) == ["last|Conv|0"]
        expected = Classifier(graph, device="cpu")(pictures[0]).scores
        assert 0 < error(eight(pictures[0]).scores, expected) < 0.01


def test_outputs_and_kept_layers_are_not_rounded():
    graph = classifier()
    net = load(graph, outputs=["stem", "y"])
    assert error(net.run(X)["stem"], exact(graph.select(["stem"]), X)) < 1e-6
    net = load(graph, keep_fp32=["reduce"])
    assert "reduce" not in rounded(net, X)
    assert in_floats(net, graph, X)["spatial"] == "it reads a tensor that is kept in fp32"


def test_a_tensor_that_rounding_would_ruin_stays_in_floats():
    """Its channels differ by little, and the next layer magnifies the difference."""
    b = Drawing()
    x = b.unit("second", b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16), 16, 16)
    close = b.reduce(x, "mean", [1]) + x * 0.004
    with b.layer("contrast"):
        x = b.conv(close, (np.eye(16) - 1 / 16).reshape(16, 16, 1, 1) * 250)
    graph = b.build({"y": b.unit("last", x, 16, 16)})
    net = load(graph)
    reasons = in_floats(net, graph, X)
    assert list(reasons) == ["stem", "contrast"] and "rounding its input would move" in reasons["contrast"]
    assert error(net.run(X)["y"], exact(graph, X)) < 0.03


def test_a_convolution_stays_in_floats_with_the_projection_that_it_is_added_to():
    b = Drawing()
    x = b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16)
    close = b.reduce(x, "mean", [1]) + x * 0.004
    with b.layer("projection"):
        shortcut = b.conv(close, (np.eye(16) - 1 / 16).reshape(16, 16, 1, 1) * 250)
    y = b.unit("expand", b.unit("spatial", x, 16, 16, 3), 16, 16, plus=shortcut)
    graph = b.build({"y": b.unit("last", y, 16, 16)})
    reasons = in_floats(net := load(graph), graph, X)
    assert list(reasons) == ["stem", "projection", "expand"] and "shares a launch" in reasons["expand"]
    assert any(label.startswith("conv 1x1 + conv 1x1") for label, _ in launches(graph, net._options.scales))
    assert error(net.run(X)["y"], exact(graph, X)) < 0.03


def residual_blocks(activation, **parameters):
    """With a projection, and a stream that two sums read."""
    b = Drawing()

    def unit(name, x, size=1, plus=None):
        y = b.unit(name, x, 16, 16, size, relu=False, plus=plus)
        with b.layer(name):
            return b.activation(y, activation, **parameters)

    x = b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16)
    x = unit("expand", unit("spatial", unit("reduce", x), 3), plus=b.unit("projection", x, 16, 16, relu=False))
    y = unit("again", unit("next", unit("inner", x), plus=x), plus=x)
    return b.build({"y": b.unit("last", y, 16, 16)})


def with_gains(scales):
    random = np.random.default_rng(0)
    tensors = {k: Grid(x.scale, x.zero, random.uniform(0.5, 1, 16).astype("f")) for k, x in scales.tensors.items()}
    return replace(scales, tensors=tensors)


def launches(graph, scales):
    """Each one's label, and the elements that it stores."""
    lowered = planner.lower(specialize(graph, {"x": X.shape}), Options("int8", scales=scales), Target())
    return [(work.label, [y.element.name for y in work.task.out.stored]) for work in lowered.apart]


def test_gains_add_no_step_after_a_relu_and_store_no_floats():
    scales = load(graph := residual_blocks("relu"))._options.scales
    found = launches(graph, with_gains(scales))
    assert found == launches(graph, scales)
    assert [stored for _, stored in found[1:-1]] == [["i8"]] * 7


@pytest.mark.parametrize(
    ("activation", "parameters"), [("relu", {}), ("clip", {"floor": -0.25, "ceiling": 1}), ("swish", {})]
)
def test_the_kernels_apply_gains_as_the_cpu_does(kernel_device, activation, parameters):
    scales = with_gains(load(graph := residual_blocks(activation, **parameters))._options.scales)
    y, on_cpu = (load(graph, scales, device=where).run(X)["y"] for where in (kernel_device, "cpu"))
    assert error(y, on_cpu) < error(on_cpu, exact(graph, X)) < 0.04


@pytest.mark.parametrize("groups", [1, 2, 32])
def test_channels_of_unlike_ranges_are_evened_out(device, groups):
    """Through a pooling, a slice and a concatenation, and for a sum too."""
    b, ranges = Drawing(), np.geomspace(1, 40, 24)
    x = b.input("x", ("n", 3, 8, 8))
    uneven = b.unit("stem", x, 3, 24, gains=ranges)
    x = b.concat([b.slice(b.max_pool(uneven, 3, stride=1, padding=1), 1, 8, None), b.unit("other", x, 3, 16)])
    undone = np.append(ranges[8:], np.ones(16)).reshape(groups, 1, -1, 1)
    w = b.weights(32, 32 // groups, 1, 1).reshape(groups, 32 // groups, -1, 1) / undone
    y = b.unit("last", b.conv(x, w.reshape(32, -1, 1, 1), groups=groups), 32, 24, relu=False)
    graph = b.build({"y": y + uneven / ranges.reshape(-1, 1, 1)})
    scales = load(graph)._options.scales
    assert scales.tensors["stem|max|0"].gains.max() > 4
    assert error(load(graph, scales, device=device).run(X)["y"], exact(graph, X)) < 0.025


def test_the_mean_error_of_rounded_weights_goes_into_the_bias():
    b, x = Drawing(), 10 + normal(4, 64, 4, 4) / 10
    graph = b.build({"y": b.conv(b.input("x", ("n", 64, 4, 4)), b.weights(16, 64, 1, 1))})
    difference = load(graph, x).run(x)["y"] - exact(graph, x)
    assert np.abs(difference.mean((0, 2, 3))).max() < 0.006  # Rounded weights alone shift it by up to 0.1.


def test_dense_layers_on_tokens_and_float16_models():
    for dtype in np.float32, np.float16:
        b, x = Drawing(), normal(2, 16, 32).astype(dtype)
        y = b.activation(b.linear(b.input("x", ("n", 16, 32), dtype), b.weights(64, 32).astype(dtype)), "gelu")
        y = b.linear(b.matmul(b.softmax(b.matmul(y, b.transpose(y, (0, 2, 1))) / 8), y), b.weights(8, 64).astype(dtype))
        net = load(graph := b.build({"y": y}), x)
        assert len(net._options.scales.layers) == 2 and net.run(x)["y"].dtype == dtype
        assert 1e-3 < error(net.run(x)["y"], exact(graph, x)) < 0.05


def test_a_transposed_convolution(device):
    b = Drawing()
    x = b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16)
    graph = b.build({"y": b.conv_transpose(x, b.weights(16, 8, 2, 2), stride=2)})
    scales = load(graph)._options.scales
    assert len(scales.layers) == 1
    assert 1e-3 < error(load(graph, scales, device=device).run(X)["y"], exact(graph, X)) < 0.03


def test_a_missing_gpu_is_warned_of_once(monkeypatch):
    def no_gpu(index):
        raise weldnn.DeviceError("there is no GPU")

    monkeypatch.setattr("weldnn.runtime.gpu.Gpu.get", no_gpu)
    with pytest.warns(RuntimeWarning, match="runs on the CPU") as warned:
        load(classifier(), X, "fp8", device="auto")
    assert len(warned) == 1


def test_a_layer_that_overflows_stays_in_floats():
    b = Drawing()
    x = b.map("exp", b.unit("stem", b.input("x", ("n", 3, 8, 8)), 3, 16) * 100)
    graph = b.build({"y": b.unit("last", x, 16, 16)})
    assert in_floats(load(graph), graph, X)["last"] == "its input is not finite in calibration"


def test_inputs_may_come_in_any_batches():
    whole = rounded(load(classifier(), np.tile(SAMPLES, (4, 1, 1, 1))), X)
    reused = np.empty_like(X)

    def one_by_one():
        for x in np.tile(SAMPLES, (4, 1, 1, 1)):
            reused[:] = x
            yield {"x": reused}

    for graph, samples in (classifier(), one_by_one()), (classifier((1, 3, 8, 8)), [SAMPLES] * 4):
        for name, grid in rounded(load(graph, samples), X).items():
            assert grid == pytest.approx(whole[name], rel=1e-4)


def test_statistics_take_bounded_memory_and_keep_the_extremes():
    statistics, planes = Statistics(2), normal(5000, 2)
    for part in planes.reshape(50, -1, 2):
        statistics.add({"low": part, "high": part, "first": part, "offset": 0 * part, "factor": 0 * part}, part.size)
    np.testing.assert_array_equal(statistics.extremes, np.sort([-planes, planes], axis=1)[:, :-65:-1])
    np.testing.assert_allclose([statistics.mean, statistics.variance], [planes.mean(0), planes.var(0)], atol=1e-5)


@pytest.mark.parametrize(
    ("samples", "precision", "message"),
    [
        (None, "int8", "precision 'int8' needs typical inputs to find its scales: give calibration="),
        ([], "fp8", "calibration is empty"),
        (X[:0], "int8", "calibration is empty"),
        ([X], "fp16", "calibration= is for precision int8 or fp8, not fp16"),
        ("photos", "int8", "calibration takes input arrays, not str"),
        ([X, X[0]], "int8", "calibration, item 1: input x.*add a batch axis"),
        ([X * np.nan], "int8", "calibration, item 0: input 'x' holds values that are not finite"),
    ],
)
def test_errors(samples, precision, message):
    with pytest.raises(weldnn.InputError, match=message):
        load(classifier(), samples, precision)


def test_fp8_needs_a_gpu_that_has_it(stand_in, monkeypatch):
    from weldnn.runtime.gpu import Gpu

    monkeypatch.setattr(Gpu.get(0), "arch", 86)
    with pytest.raises(weldnn.DeviceError, match=r"has no fp8: that needs compute capability 8\.9, and it has 8\.6"):
        load(classifier(), precision="fp8", device="cuda")
