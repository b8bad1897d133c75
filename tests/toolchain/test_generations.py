"""Other GPUs and drivers: the choice of assembler, emulation, and registers. None of it needs a GPU."""

import re
from types import SimpleNamespace

import pytest
import triton
from triton.backends.nvidia import compiler as nvidia

import weldnn
from benchmarks import cases, spills
from tests.harness import Case, assert_close
from tests.kernels.test_configs import residual
from tests.kernels.test_scalar import FLOATS, functions_on
from weldnn import DeviceError
from weldnn.compiler import planner
from weldnn.compiler.assemble import Choice
from weldnn.devices import cuda
from weldnn.engine import file, plans, records
from weldnn.graph.options import Options
from weldnn.kernels.common.call import Target
from weldnn.kernels.conv.problem import ConvConfig
from weldnn.net.measuring import program_for
from weldnn.plan import cards
from weldnn.plan.kernel import Binary
from weldnn.runtime.gpu import Gpu
from weldnn.toolchain import build, loader, triton_internals
from weldnn.toolchain.triton_internals import Host, TooLarge, assembler, compile_stages, kernel_key, resources

SHIPPED = {"3.6": ("12.8", "12.9"), "3.7": ("12.8", "13.1"), "3.8": ("12.9", "13.3"), "own": ("13.0", "13.0")}
"""Triton's assemblers for GPUs before compute capability 10.0, and for the rest."""


def ship(monkeypatch, release):
    monkeypatch.setattr(
        nvidia, "get_ptxas", lambda a: SimpleNamespace(path="ptxas", version=SHIPPED[release][a >= 100])
    )


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))


def last_kernel(draw, arch, config=None, precision="fp16"):
    target = Target(arch, *cards.CARDS[arch])
    lowered = Case(draw).lower(precision, target)
    *choices, last = planner.untuned(lowered, target)
    return planner.assemble(lowered, [*choices, Choice(config) if config else last]).plan.launches[-1].kernel


def small(t):
    return t.conv(t.x(2, 64, 14, 14), t.w(64, 64, 3, 3), padding=1)


@pytest.mark.parametrize(
    ("release", "arch", "driver", "chosen"),
    [
        ("3.8", 75, 12040, (12, 9)),
        ("3.8", 90, 13000, (12, 9)),
        ("3.8", 120, 13000, (13, 3)),
        ("3.8", 120, 12080, (12, 9)),
        ("3.8", 121, 12090, (12, 9)),
        ("3.7", 100, 12080, (12, 8)),
        ("3.7", 110, 13000, (13, 1)),
        ("3.6", 120, 12080, (12, 9)),
    ],
)
def test_the_assembler_suits_the_gpu_and_the_driver(monkeypatch, release, arch, driver, chosen):
    ship(monkeypatch, release)
    assert assembler(Host(arch, driver)).release == chosen


@pytest.mark.parametrize(
    ("release", "arch", "driver", "remedy"),
    [("3.6", 110, 13000, "install Triton 3.8"), ("3.7", 103, 12090, "release 580"), ("own", 86, 12040, "release 580")],
)
def test_without_one_the_error_says_what_to_install(monkeypatch, release, arch, driver, remedy):
    kernel = last_kernel(small, 86)
    ship(monkeypatch, release)
    with pytest.raises(DeviceError, match=f"sm_{arch}.*{remedy}"):
        build.build([kernel], arch, host=Host(arch, driver))


@pytest.mark.parametrize("arch", [100, 120])
def test_an_older_driver_gets_cuda_12s_code(arch):
    kernel = last_kernel(small, arch, ConvConfig(64, 64, 32, 4, 3, box=(1, 8, 8)))
    binary = build.build([kernel], arch, host=Host(arch, 12080))[kernel]
    assert re.findall(rb"compilation tools, release (\d+)", binary.cubin) == [b"12"]


def test_an_engine_is_rebuilt_if_the_driver_cannot_load_its_cubins(tmp_path):
    kernel, saved = last_kernel(lambda t: t.x(8) * 2, 120), {"arch": 120, "layout": plans.LAYOUT}
    for driver in 12080, 13000:
        with file.writing(tmp_path / "e") as writer:
            binary = build.build([kernel], 120, host=Host(120, driver))[kernel]
            writer.table["gpu"] = {"contents": writer.add_json({"binaries": [records.encode(binary, writer)]})}
        old, new = (
            plans.obstacle(saved, SimpleNamespace(arch=120, real_arch=120, driver=n), file.Reader(tmp_path / "e"))
            for n in (12080, 13000)
        )
        assert new is None
        assert ("release 580" in (old or "")) == (assembler(Host(120, driver)).release[0] == 13)


def test_the_key_follows_the_assembler(monkeypatch):
    kernel = last_kernel(small, 86)
    keys = [kernel_key(kernel, 86), kernel_key(kernel, 86, Host(90))]
    assert kernel_key(kernel, 86, Host(86, 12040)) == keys[0]
    other = triton.knobs.nvidia.ptxas_blackwell.path
    for name, value in ("TRITON_PTXAS_PATH", other), ("PTXAS_OPTIONS", "-O1"), ("DISABLE_LLVM_OPT", "1"):
        monkeypatch.setenv(name, value)
        keys.append(kernel_key(kernel, 86))
    assert len(set(keys)) == len(keys)


def test_too_much_tensor_memory_is_refused(monkeypatch):
    kernel = last_kernel(small, 100, ConvConfig(128, 64, 32, 4, 2))
    monkeypatch.setattr(triton_internals, "_TENSOR_MEMORY", 32)
    failure = build.build([kernel], 100)[kernel]
    assert isinstance(failure, TooLarge) and "columns of tensor memory" in failure


@pytest.mark.parametrize("failure", [TooLarge("too large"), "its shared memory is misspelled"])
def test_only_a_kernel_that_is_too_large_gives_way(monkeypatch, failure):
    lowered = Case(small).lower("fp16")
    choices = planner.untuned(lowered, Target())
    first = planner.assemble(lowered, choices).plan.launches[-1].kernel
    refusing = SimpleNamespace(
        target=Target(), stream=None, constants=dict, functions=lambda ks: ({}, {k: failure for k in ks if k == first})
    )
    monkeypatch.setattr(cuda, "Loader", lambda gpu: refusing)
    monkeypatch.setattr(cuda, "Workspace", lambda gpu: SimpleNamespace(stream=None))
    monkeypatch.setattr(cuda, "Executable", lambda workspace, plan, *rest: plan)
    backend = cuda.CudaDevice(SimpleNamespace(device="cuda"), Options("fp16"))
    if isinstance(failure, TooLarge):
        assert first not in backend.load(lowered, choices).kernels
    else:
        with pytest.raises(DeviceError, match="misspelled"):
            backend.load(lowered, choices)


@pytest.mark.parametrize("arch", [75, 80, 86])
def test_an_older_generations_ptx_is_assembled_for_the_gpu_at_hand(monkeypatch, arch):
    monkeypatch.setenv("WELDNN_EMULATE", f"sm_{arch}")
    assert cards.emulated(90, 227 << 10) == arch
    with triton_internals.exclusive:
        outputs, _ = compile_stages(last_kernel(small, arch), arch, Host(90))
    assert f".target sm_{arch}" in outputs["ptx"] and "griddepcontrol" not in outputs["ptx"]
    assert outputs["cubin"][0x30] == 90  # The low byte of the ELF header's flags.


@pytest.mark.parametrize("wanted", ["75", "sm_70", "sm_80", "sm_89", "sm_120"])
def test_a_gpu_emulates_only_what_it_can_run(monkeypatch, wanted):
    monkeypatch.setenv("WELDNN_EMULATE", wanted)
    with pytest.raises(DeviceError, match=f"WELDNN_EMULATE is '{wanted}', but this GPU can emulate sm_75, sm_86$"):
        cards.emulated(89, 99 << 10)


def layers(t):
    x = t.activation(t.conv(t.x(1, 8, 6, 7), t.w(40, 8, 3, 3), padding=1), "relu")
    x = t.reshape(x, (1, 40, 42))
    return t.matmul(t.softmax(t.matmul(x, t.transpose(x, (0, 2, 1))) * 0.1), x), t.matmul(x, t.x(1, 42, 20))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_t4_runs_on_the_gpu(stand_in, precision):
    stand_in.attributes |= {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5}
    stand_in.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"] = 64 << 10
    case = Case(layers)
    with weldnn.load(case.free, precision=precision) as net:
        assert_close(net.run(case.feeds), case.graph, case.feeds, precision)
        assert net.device == "cuda"
        assert {"conv", "attention", "matmul"} <= {kernel.name for kernel in program_for(net, case.feeds).plan.kernels}


def test_emulation_takes_the_cards_limits_and_keeps_its_engines_apart(stand_in, monkeypatch, tmp_path):
    case, compiled, real = Case(layers), set(), build.build
    monkeypatch.setattr(loader, "build", lambda ks, *rest: compiled.add((rest[0], rest[2].arch)) or real(ks, *rest))
    monkeypatch.setenv("WELDNN_EMULATE", "sm_86")
    with weldnn.load(case.free, device="cuda") as net:
        assert_close(net.run(case.feeds), case.graph, case.feeds)
        net.save(tmp_path / "e.weldnn")
    gpu = Gpu._opened.pop(0)
    assert (gpu.arch, gpu.sms, gpu.shared_memory) == (86, 82, 99 << 10) and compiled == {(86, 90)}
    monkeypatch.delenv("WELDNN_EMULATE")
    with pytest.warns(RuntimeWarning, match="as sm_86.* rebuilt"):
        weldnn.load(tmp_path / "e.weldnn", device="cuda").close()
    assert compiled == {(86, 90), (90, 90)}


def test_every_scalar_function_compiles_for_the_oldest_gpu():
    kernels = functions_on(FLOATS)[1].plan().kernels
    assert all(isinstance(binary, Binary) for binary in build.build(kernels, 75).values())


HEAVY = {
    "a residual on a large tile": ("fp16", residual((8, 64, 56, 56), (256, 64, 1, 1), (8, 256, 56, 56))),
    "a large tile with split-K": ("fp16", residual((1, 256, 38, 38), (512, 256, 3, 3), (1, 512, 38, 38), padding=1)),
    "float32": ("fp32", residual((1, 128, 28, 28), (512, 128, 1, 1), (1, 512, 28, 28))),
    "a float32 residual": ("tf32", residual((8, 512, 28, 28), (512, 512, 1, 1), (8, 512, 28, 28))),
    "phases, stored apart": ("fp16", lambda t: t.conv(t.x(1, 32, 512, 512), t.w(3, 32, 9, 9), t.w(3), padding=4)),
}


@pytest.mark.parametrize("arch", [86, 120])
@pytest.mark.parametrize("name", HEAVY)
def test_untuned_kernels_do_not_spill(name, arch):
    """A sample of what `benchmarks.spills` checks."""
    precision, draw = HEAVY[name]
    kernels = spills.untuned_kernels(Case(draw).graph, precision, arch)
    assert not spills.faults({k: what for k, what in kernels.items() if k.name == "conv"}, arch)


def test_the_depthwise_benchmark_does_not_spill_in_either_layout():
    kernels = spills.kernels_of(cases.Case("depthwise", 16), [120])[120]
    assert [kernel.name for kernel in kernels].count("depthwise") == 2 and not spills.faults(kernels, 120)


def test_a_spill_is_noticed():
    kernel = last_kernel(HEAVY["a residual on a large tile"][1], 86, ConvConfig(128, 128, 64, 4, 2, early=True))
    (fault,) = spills.faults({kernel: "a layer"}, 86)
    assert "spills" in fault and resources(build.build([kernel], 86)[kernel].cubin)["REG"] == 255
