"""RNN, GRU and LSTM as one launch, against onnxruntime and the float64 reference."""

import contextlib

import numpy as np
import pytest

import weldnn
from tests.formats.onnx.models import agrees, assert_close, normal, one_node, run, run_onnxruntime
from tests.harness import Case, Forced, across_precisions
from weldnn import formats
from weldnn.compiler.assemble import Choice
from weldnn.graph.trace import specialize
from weldnn.kernels.common.call import Target
from weldnn.kernels.recurrent.cells import Config, Recurrence
from weldnn.plan.cards import CARDS
from weldnn.toolchain import triton_internals

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, hidden=5, steps=4, batch=3, lengths=None, bare=False, fed=1, dtype=np.float32, **attributes):
    """A model and its feeds. A bare one has no bias, initial states or peepholes."""
    attributes = {"direction": "bidirectional", "hidden_size": hidden} | attributes
    count, rows = 1 + (attributes["direction"] == "bidirectional"), GATES[op_type] * hidden
    arrays = [normal(steps, batch, 8), normal(count, rows, 8) / 3, normal(count, rows, hidden, seed=1) / hidden**0.5]
    arrays += [normal(count, 2 * rows), normal(count, batch, hidden, seed=2)]
    arrays += [normal(count, batch, hidden, seed=3), normal(count, 3 * hidden, seed=4)] * (op_type == "LSTM")
    inputs = [None if bare and index > 2 else array.astype(dtype) for index, array in enumerate(arrays)]
    inputs.insert(4, None if lengths is None else np.int32(lengths))
    return one_node(op_type, *inputs, fed=fed, outputs=2 + (op_type == "LSTM"), **attributes)


class Layer(Case):
    def __init__(self, *arguments, **options):
        model, self.feeds = layer(*arguments, **options)
        self.graph = specialize(formats.read(model), {name: x.shape for name, x in self.feeds.items()})


CELLS = {
    "RNN": {"op_type": "RNN"},
    "GRU": {"op_type": "GRU"},
    "GRU reset late": {"op_type": "GRU", "linear_before_reset": 1},
    "LSTM": {"op_type": "LSTM"},
}
OPTIONS = {
    "bare": {"bare": True, "direction": "forward"},
    "reverse": {"direction": "reverse", "lengths": [4, 1, 3], "clip": 0.7},
    "all fed": {"lengths": [2, 0, 4], "fed": 8},
    "one of each": {"hidden": 1, "steps": 1, "batch": 1},
    "two programs": {"batch": 18, "steps": 3, "lengths": np.arange(18) % 4, "hidden": 16},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("cell", CELLS)
def test_it_agrees_with_onnxruntime(device, cell, options):
    agrees(*layer(**CELLS[cell], **OPTIONS[options]), device)


def test_each_direction_has_its_own_activations(device):
    names = ["HardSigmoid", "LeakyRelu", "Softplus", "Sigmoid", "Relu", "Tanh"]
    agrees(*layer("LSTM", activations=names, activation_alpha=[0.3, 0.1], activation_beta=[0.4]), device)


def test_input_and_forget_gates_can_be_coupled(device):
    agrees(*layer("LSTM", input_forget=1, clip=1.5), device)


@pytest.mark.parametrize("cell", CELLS)
def test_the_batch_may_come_first(device, cell):
    """onnxruntime has only the usual layout."""
    model, feeds = layer(**CELLS[cell], lengths=[4, 1, 3], fed=8)
    y, *last = run_onnxruntime(model, feeds)
    feeds = {name: x.swapaxes(0, 1) if name in ("x0", "x5", "x6") else x for name, x in feeds.items()}
    attributes = {name: value for name, value in CELLS[cell].items() if name != "op_type"}
    options = {"fed": 8, "outputs": 1 + len(last), "layout": 1, "direction": "bidirectional"} | attributes
    results = run(*one_node(CELLS[cell]["op_type"], *feeds.values(), **options), device)
    assert_close(results, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)])


@across_precisions(CELLS)
def test_precisions(kernel_device, precision, name):
    case = Layer(**CELLS[name], hidden=48, steps=6)
    assert [one.element.name for one in tasks(case, precision)] == [precision]
    case.check(kernel_device, precision)


@pytest.mark.parametrize("cell", CELLS)
def test_a_float16_model(kernel_device, cell):
    Layer(**CELLS[cell], hidden=12, dtype=np.float16).check(kernel_device)


@pytest.mark.parametrize(("hidden", "config"), [(37, Config(32, 16, 4, 3)), (40, Config(32, 32, 4, 2))])
@pytest.mark.parametrize("cell", CELLS)
def test_a_state_of_several_tiles(kernel_device, cell, hidden, config):
    forced = Forced(Layer(**CELLS[cell], hidden=hidden, steps=3, lengths=[3, 1, 2]), kernel_device)
    forced.check(forced.task(Recurrence), Choice(config))


@pytest.mark.parametrize(("hidden", "precision"), [(48, "fp16"), (100, "fp32"), (256, "fp16"), (512, "fp16")])
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_long_sequences_give_the_same_bits_each_time(cuda, cell, hidden, precision):
    """A missing barrier would show only on a GPU."""
    case = Layer(**CELLS[cell], hidden=hidden, steps=100, batch=20)
    case.check(cuda, precision)
    np.testing.assert_equal(case.run(cuda, precision), case.run(cuda, precision))


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_outside_the_sequence_is_the_inputs_fault(device, length):
    model, feeds = layer("GRU", lengths=[4, 0, 2], fed=5)
    with contextlib.closing(weldnn.load(model, device=device)) as net:
        with pytest.raises(weldnn.InputError, match="sequence_lens must be from 0 to 4"):
            net.run(feeds | {"x4": np.int32([4, length, 2])})
        assert_close(list(net.run(feeds).values()), run_onnxruntime(model, feeds))


def tasks(case, precision):
    return [work.task for work in case.lower(precision).work if isinstance(work.task, Recurrence)]


def kernel_of(plan):
    (kernel,) = (launch.kernel for launch in plan.launches if launch.kernel.name == "recurrent")
    return kernel


def test_a_new_length_or_batch_needs_no_more_launches_and_no_other_kernel():
    plans = [Layer("LSTM", 50, *sizes).plan("fp16") for sizes in ((2, 2), (25, 1), (500, 7), (1, 32))]
    assert len({kernel_of(plan) for plan in plans}) == 1
    assert max(len(plan.launches) for plan in plans) == len(plans[0].launches)


@pytest.mark.parametrize(
    ("cell", "hidden", "precision", "arch"),
    [
        ("LSTM", 48, "fp16", 90),
        ("LSTM", 96, "fp16", 90),
        ("LSTM", 512, "fp16", 90),
        ("LSTM", 256, "fp32", 90),
        ("LSTM", 256, "tf32", 86),
        ("LSTM", 100, "fp16", 75),
        ("GRU", 256, "bf16", 80),
        ("GRU reset late", 150, "fp16", 120),
        ("RNN", 64, "fp16", 100),
    ],
)
def test_it_fits_in_registers_and_loads_no_state_ahead_of_its_barrier(cell, hidden, precision, arch):
    target = Target(arch, *CARDS[arch])
    kernel = kernel_of(Layer(**CELLS[cell], hidden=hidden, lengths=[4, 1, 3]).plan(precision, target))
    with triton_internals.exclusive:
        outputs, metadata = triton_internals.compile_stages(kernel, arch)
    assert triton_internals.resources(outputs["cubin"])["STACK"] == 0
    assert metadata["shared"] <= target.shared_memory
    if hidden <= 64:  # With one tile, all that there is to copy ahead is the next step's state.
        assert "cp.async" not in outputs["ptx"]
