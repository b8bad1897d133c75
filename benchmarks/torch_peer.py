"""PyTorch: the float32 reference, and torch.compile in its default mode, frozen and replayed as a CUDA graph."""

import os
import statistics
import threading

os.environ.update(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_COMPILE_THREADS="2", OMP_NUM_THREADS="1")

import numpy as np
import torch
import torch.nn.functional as F
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peer import gpu_alone, relative_error, serve


def _conv(x, w, bias, stride, padding, groups):
    return (F.conv2d if x.dim() == 4 else F.conv3d)(x, w, bias, stride, padding, 1, groups)


def _weighted_sum(*inputs, coeffs):
    return sum(c * x for c, x in zip(coeffs, inputs, strict=True))


def _attention(x, length, heads, depth):
    q, k, v = x.reshape(-1, length, 3, heads, depth).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


OPERATIONS = {
    "conv": _conv,
    "linear": lambda x, w, bias: F.linear(x.flatten(1), w, bias),
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "swish": F.silu,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "add": torch.add,
    "mul": torch.mul,
    "mean": lambda x: (F.adaptive_avg_pool2d if x.dim() == 4 else F.adaptive_avg_pool3d)(x, 1),
    "concat": lambda *parts: torch.cat(parts, 1),
    "second_half": lambda x, start: x[:, start:],
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0),
    "max_pool": lambda x, size, stride, padding: F.max_pool2d(x, size, stride, padding),
    "pool_with_indices": lambda x: F.max_pool2d(x, 2, 2, return_indices=True),
    "pick": lambda results, index: results[index],
    "unpool": lambda x, indices: F.max_unpool2d(x, indices, 2, 2),
    "instance_norm": lambda x, scale, shift: F.instance_norm(x, weight=scale, bias=shift),
    "mvn": lambda x, split_axis: F.instance_norm(x) if split_axis == 2 else F.group_norm(x, 1),
    "weighted_sum": _weighted_sum,
    "shortcut": lambda x, other: torch.cat([x[:, : other.shape[1]] + other, x[:, other.shape[1] :]], 1),
    "dense": F.linear,
    "gelu": F.gelu,
    "layer_norm": lambda x, scale, shift: F.layer_norm(x, scale.shape, scale, shift, 1e-6),
    "scale": torch.mul,
    "channels_last": lambda x: x.permute(0, 2, 3, 1),
    "channels_first": lambda x: x.permute(0, 3, 1, 2),
    "flatten": lambda x: x.flatten(1),
    "tokens": lambda x, first, positions: torch.cat([first.expand(len(x), -1, -1), x.flatten(1, 2)], 1) + positions,
    "attention": _attention,
    "first_token": lambda x: x[:, 0],
}


def _on_gpu(array, dtype, channels_last):
    tensor = torch.from_numpy(array).cuda()
    tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if channels_last and tensor.dim() >= 4:
        return tensor.contiguous(memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d)
    return tensor


class Network(torch.nn.Module):
    def __init__(self, recipe, dtype, channels_last):
        super().__init__()
        self.recipe, self.inputs = recipe, [_on_gpu(x, dtype, channels_last) for x in recipe.inputs]
        self.names = [[f"w{i}_{j}" for j in range(len(layer.weights))] for i, layer in enumerate(recipe.layers)]
        for names, layer in zip(self.names, recipe.layers, strict=True):
            for name, w in zip(names, layer.weights, strict=True):
                self.register_parameter(name, torch.nn.Parameter(_on_gpu(w, dtype, channels_last), False))

    def forward(self, *inputs):
        return self.recipe.run(OPERATIONS, inputs, [[getattr(self, name) for name in own] for own in self.names])

    def arrays(self):
        return [y.cpu().numpy() for y in self(*self.inputs)]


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
    exact, networks = Network(recipe, torch.float32, False), [Network(recipe, dtype, layout) for layout in layouts]
    torch.backends.cudnn.benchmark = False
    _use_tf32(False)
    with FlopCounterMode(display=False) as counter:
        references = exact.arrays()
    np.savez(folder / f"{case}.npz", *references)
    torch.backends.cudnn.benchmark = True
    _use_tf32(case.precision == "tf32")
    with gpu_alone(folder):
        results = [network.arrays() for network in networks]
    figures = {"flops": counter.get_total_flops(), "torch_error": relative_error(results[0], references)}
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
