"""XLA through JAX, in fp16 and channels last. Calls are queued back to back, so it is timed on batches only."""

import os
import statistics
import time

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peer import gpu_alone, serve


def _conv(x, w, bias=None, *, stride, padding, groups):
    layouts, pads = ("NHWC", "OHWI", "NHWC"), [(n, n) for n in padding]
    y = jax.lax.conv_general_dilated(x, w, stride, pads, dimension_numbers=layouts, feature_group_count=groups)
    return y if bias is None else y + bias


def _max_pool(x, size, stride, padding):
    pads = (0, 0), (padding, padding), (padding, padding), (0, 0)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, stride, stride, 1), pads)


def _tokens(x, first, positions):
    return jnp.concatenate([first.repeat(len(x), 0), x.reshape(len(x), -1, x.shape[-1])], 1) + positions


def _attention(x, length, heads, depth):
    q, k, v = jnp.unstack(x.reshape(-1, length, 3, heads, depth), axis=2)
    weights = jax.nn.softmax(jnp.einsum("nqhd,nkhd->nhqk", q, k) * depth**-0.5)
    return jnp.einsum("nhqk,nkhd->nqhd", weights, v).reshape(-1, length, heads * depth)


def _layer_norm(x, scale, shift):
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-6).astype(x.dtype) * scale + shift


def _pixel_attention(x, heads, keys, values):
    q, k, v = jnp.split(x.reshape(len(x), -1, heads, 2 * keys + values), [keys, 2 * keys], 3)
    weights = jax.nn.softmax(jnp.einsum("nqhd,nkhd->nhqk", q, k) * keys**-0.5)
    return [y.reshape(*x.shape[:3], -1) for y in (jnp.einsum("nhqk,nkhd->nqhd", weights, v), v)]


def _boxes(fine, middle, coarse, bins, centres, strides):
    cells = jnp.concatenate([x.reshape(len(x), -1, 144) for x in (fine, middle, coarse)], 1)
    reach = jax.nn.softmax(cells[..., :64].reshape(len(cells), -1, 4, 16)) @ bins.ravel()
    first, last = centres[0].T - reach[..., :2], centres[0].T + reach[..., 2:]
    boxes = jnp.concatenate([(first + last) / 2, last - first], 2) * strides.T
    return jnp.concatenate([boxes, jax.nn.sigmoid(cells[..., 64:])], 2)


OPERATIONS = {
    "conv": _conv,
    "linear": lambda x, w, bias: x.reshape(len(x), -1) @ w.T + bias,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky": lambda x: jax.nn.leaky_relu(x, 0.1),
    "swish": jax.nn.swish,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "add": jnp.add,
    "mul": jnp.multiply,
    "mean": lambda x: x.mean((1, 2), keepdims=True),
    "concat": lambda *parts: jnp.concatenate(parts, -1),
    "second_half": lambda x, start: x[..., start:],
    "upsample": lambda x: x.repeat(2, 1).repeat(2, 2),
    "max_pool": _max_pool,
    "dense": lambda x, w, bias: x @ w.T + bias,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "layer_norm": _layer_norm,
    "scale": jnp.multiply,
    "channels_last": lambda x: x,
    "channels_first": lambda x: x,
    "flatten": lambda x: x.reshape(len(x), -1),
    "tokens": _tokens,
    "attention": _attention,
    "first_token": lambda x: x[:, 0],
    "batch_norm": lambda x, mean, variance, scale, shift: (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + shift,
    "average_pool": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4,
    "halves": lambda x: jnp.split(x, 2, -1),
    "pick": lambda results, index: results[index],
    "pixel_attention": _pixel_attention,
    "boxes": _boxes,
}


def _on_gpu(array):
    return jax.device_put((np.moveaxis(array, 1, -1) if array.ndim == 4 else array).astype(np.float16, order="C"))


def prepare(case, folder):
    recipe = case.recipe()
    arguments = [_on_gpu(x) for x in recipe.inputs], [[_on_gpu(w) for w in layer.weights] for layer in recipe.layers]
    lowered = jax.jit(lambda inputs, weights: recipe.run(OPERATIONS, inputs, weights)).lower(*arguments)
    with gpu_alone(folder):
        compiled = lowered.compile()
        jax.block_until_ready(compiled(*arguments))

    def measure():
        times = []
        for _ in range(7):
            start = time.perf_counter()
            jax.block_until_ready([compiled(*arguments) for _ in range(30)])
            times.append((time.perf_counter() - start) / 30)
        return {"xla": statistics.median(times)}

    return measure


if __name__ == "__main__":
    serve(prepare)
