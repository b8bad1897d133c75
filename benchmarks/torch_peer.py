"""PyTorch, eager and under torch.compile in its default mode with freezing, each replayed as a CUDA graph."""

import os
import statistics
import threading

os.environ.update(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_COMPILE_THREADS="4", OMP_NUM_THREADS="1")

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peer import gpu_alone, relative_error, serve
from benchmarks.services import references_for
from benchmarks.torch_network import Network


def _use_tf32(allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def _replayed_seconds(function, inputs):
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        function(*inputs)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(103):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[3:])


def _autotune_alone(folder):
    """Inductor times its own candidates, which must not share the GPU with another peer's."""
    plain, inside = type(benchmarker).benchmark_gpu, threading.local()

    def benchmark(function, *arguments, **options):
        if getattr(inside, "yes", False):
            return plain(benchmarker, function, *arguments, **options)
        function()
        with gpu_alone(folder):
            inside.yes = True
            try:
                return plain(
                    benchmarker, function, *arguments, **options | {"memory_warmup_iters": 10, "benchmark_iters": 20}
                )
            finally:
                inside.yes = False

    benchmarker.benchmark_gpu = benchmark


def prepare(case, folder):
    torch.set_grad_enabled(False)
    recipe, dtype = case.recipe(), torch.float16 if case.precision == "fp16" else torch.float32
    layouts = (True,) if case.precision == "fp16" and not case.is_operator else (True, False)
    networks = [Network(recipe, device="cuda", dtype=dtype, channels_last=layout) for layout in layouts]
    torch.backends.cudnn.benchmark = True
    _use_tf32(case.precision == "tf32")
    with gpu_alone(folder):
        results = [network.arrays() for network in networks]
        with FlopCounterMode(display=False) as counter:
            networks[0].arrays()
    error = relative_error(results[0], references_for(case, folder))
    figures = {"flops": counter.get_total_flops(), "torch_error": error}
    _autotune_alone(folder)
    compiled = [torch.compile(network, dynamic=False) for network in networks]
    for network, fast in zip(networks, compiled, strict=True):
        fast(*network.inputs)
    torch.cuda.synchronize()

    def measure():
        _use_tf32(case.precision == "tf32")
        for name, functions in ("torch_graph", networks), ("torch_compile", compiled):
            figures[name] = min(_replayed_seconds(f, n.inputs) for f, n in zip(functions, networks, strict=True))
        return figures

    return measure


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 64
    serve(prepare)
