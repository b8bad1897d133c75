"""Measures weldnn. The process that runs this loads no other framework."""

import statistics
import time

import numpy as np

import weldnn
from weldnn.net.measuring import program_for


def graph_of(recipe, channels_last=False):
    """With `channels_last`, the inputs and outputs are in that layout, and not in the usual one."""
    b = weldnn.Builder()

    def tokens(x, first, positions):
        first = np.repeat(first, len(recipe.inputs[0]), 0)
        return b.concat([first, b.flatten(x, 1, 2)]) + positions

    def attention(x, length, heads, depth):
        """As separate nodes, the way exporters write it."""
        parts = b.split(b.transpose(b.reshape(x, (-1, length, 3, heads, depth)), (2, 0, 3, 1, 4)), 3, 0)
        q, k, v = (b.reshape(part, (-1, heads, length, depth)) for part in parts)
        weights = b.softmax(b.matmul(q, b.transpose(k, (0, 1, 3, 2))) * depth**-0.5)
        return b.flatten(b.transpose(b.matmul(weights, v), (0, 2, 1, 3)), 2)

    operations = {
        "conv": lambda x, w, bias, **options: b.conv(x, w.astype(recipe.inputs[0].dtype), bias, **options),
        "linear": lambda x, w, bias: b.linear(b.flatten(x), w, bias),
        "relu": lambda x: b.activation(x, "relu"),
        "relu6": lambda x: b.activation(x, "clip", floor=0, ceiling=6),
        "leaky": lambda x: b.activation(x, "relu", slope=0.1),
        "swish": lambda x: b.activation(x, "swish"),
        "mish": lambda x: b.activation(x, "mish"),
        "sigmoid": lambda x: b.activation(x, "sigmoid"),
        "add": lambda x, y: x + y,
        "mul": lambda x, y: x * y,
        "mean": b.global_pool,
        "concat": lambda *parts: b.concat(parts),
        "second_half": lambda x, start: b.slice(x, 1, start, None),
        "upsample": lambda x: b.resize(x, scales=(2, 2)),
        "max_pool": lambda x, size, **options: b.max_pool(x, size, **options),
        "pool_with_indices": lambda x: b.max_pool(x, 2, return_indices=True),
        "pick": lambda results, index: results[index],
        "unpool": lambda x, indices: b.max_unpool(x, indices, 2),
        "instance_norm": lambda x, scale, shift: b.affine(b.mvn(x, eps=1e-5), scale, shift),
        "mvn": lambda x, split_axis: b.mvn(x, split_axis, eps=1e-5),
        "weighted_sum": lambda *inputs, coeffs: b.eltwise(inputs, coeffs=coeffs),
        "shortcut": b.shortcut,
        "dense": b.linear,
        "gelu": lambda x: b.activation(x, "gelu"),
        "layer_norm": lambda x, scale, shift: b.mvn(x, -1, eps=1e-6) * scale + shift,
        "scale": lambda x, factors: x * factors,
        "channels_last": lambda x: b.transpose(x, (0, 2, 3, 1)),
        "channels_first": lambda x: b.transpose(x, (0, 3, 1, 2)),
        "flatten": b.flatten,
        "tokens": tokens,
        "attention": attention,
        "first_token": lambda x: b.flatten(b.slice(x, 1, 0, 1)),
    }
    inputs = [b.input(name, x.shape, x.dtype) for name, x in feeds_of(recipe, channels_last, copy=False).items()]
    inputs = [b.transpose(x, (0, 3, 1, 2)) if channels_last else x for x in inputs]
    outputs = recipe.run(operations, inputs, [layer.weights for layer in recipe.layers])
    return b.build({f"y{i}": b.transpose(y, (0, 2, 3, 1)) if channels_last else y for i, y in enumerate(outputs)})


def feeds_of(recipe, channels_last=False, copy=True):
    arrays = [np.moveaxis(x, 1, -1) if channels_last else x for x in recipe.inputs]
    return {f"x{i}": np.ascontiguousarray(x) if copy else x for i, x in enumerate(arrays)}


def median_seconds(function, runs):
    times = []
    for _ in range(runs + 3):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def measure(case):
    """The figures, and the outputs in the usual layout. MVN gets the better of both layouts, as peers do."""
    recipe = case.recipe()
    if not case.is_operator:
        return _measure(case, recipe, False)
    results = [_measure(case, recipe, layout) for layout in ((True, False) if "mvn" in case.name else (True,))]
    figures, outputs = min(results, key=lambda result: result[0]["seconds"])
    return figures | {"channels_last": results[0][0]["seconds"]}, outputs


def _measure(case, recipe, channels_last):
    graph, feeds = graph_of(recipe, channels_last), feeds_of(recipe, channels_last)
    figures = {}
    if not case.is_operator:
        with weldnn.load(graph, device="cuda", precision=case.precision) as net:
            figures["untuned"] = program_for(net, feeds).gpu_seconds(feeds, runs=50)
    start = time.perf_counter()
    with weldnn.load(graph, device="cuda", precision=case.precision, tune=True) as net:
        figures["tuning"] = time.perf_counter() - start
        program, outputs = program_for(net, feeds), list(net.run(feeds).values())
        plan = program.plan
        figures |= {
            "seconds": program.gpu_seconds(feeds, runs=100),
            "launches": len(plan.launches),
            "arena": plan.block_bytes("arena"),
            "weights": plan.block_bytes("constant"),
            "least_traffic": plan.block_bytes("input") + plan.block_bytes("output") + plan.block_bytes("constant"),
            "repeats": all(map(np.array_equal, outputs, net.run(feeds).values())),
        }
        if not case.is_operator:
            figures["host_to_host"] = median_seconds(lambda: net.run(feeds), 30)
    return figures, [np.moveaxis(y, -1, 1) if channels_last else y for y in outputs]
