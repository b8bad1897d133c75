"""A recipe in PyTorch: the peer's module, the ONNX file that weldnn is given, and the float32 reference."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.networks import recipe_of
from weldnn.files import replacing


def _conv(x, w, bias=None, *, stride, padding, groups):
    return (F.conv2d if x.dim() == 4 else F.conv3d)(x, w, bias, stride, padding, 1, groups)


def _weighted_sum(*inputs, coeffs):
    return sum(c * x for c, x in zip(coeffs, inputs, strict=True))


def _attention(x, length, heads, depth):
    q, k, v = x.reshape(-1, length, 3, heads, depth).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _pixel_attention(x, heads, keys, values):
    """The mixed values, and the values themselves."""
    batch, _, height, width = x.shape
    q, k, v = x.view(batch, heads, 2 * keys + values, height * width).split([keys, keys, values], 2)
    weights = (q.transpose(2, 3) @ k * keys**-0.5).softmax(3)
    return [y.reshape(batch, heads * values, height, width) for y in (v @ weights.transpose(2, 3), v)]


def _boxes(fine, middle, coarse, bins, centres, strides):
    """Each side's distance from its cell's centre is the mean of a distribution over bins."""
    batch = fine.shape[0]
    sides, scores = torch.cat([x.view(batch, 144, -1) for x in (fine, middle, coarse)], 2).split([64, 80], 1)
    reach = F.conv2d(sides.view(batch, 4, 16, -1).transpose(1, 2).softmax(1), bins).view(batch, 4, -1)
    before, after = reach.chunk(2, 1)
    first, last = centres - before, centres + after
    return torch.cat([torch.cat([(first + last) / 2, last - first], 1) * strides, scores.sigmoid()], 1)


def _tokens(x, first, positions):
    return torch.cat([first.expand(x.shape[0], -1, -1), x.flatten(1, 2)], 1) + positions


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
    "tokens": _tokens,
    "attention": _attention,
    "first_token": lambda x: x[:, 0],
    "normalize": lambda x, mean, deviation: (x.permute(0, 3, 1, 2).to(mean.dtype) - mean) / deviation,
    "batch_norm": F.batch_norm,
    "average_pool": lambda x: F.avg_pool2d(x, 2),
    "halves": lambda x: x.chunk(2, 1),
    "pixel_attention": _pixel_attention,
    "boxes": _boxes,
}


def _tensor(array, device, dtype, channels_last):
    tensor = torch.from_numpy(array).to(device)
    tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if channels_last and tensor.dim() >= 4:
        return tensor.contiguous(memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d)
    return tensor


class Network(torch.nn.Module):
    def __init__(self, recipe, operations=OPERATIONS, device="cpu", dtype=torch.float32, channels_last=False):
        super().__init__()
        self.recipe, self.operations = recipe, operations
        self.inputs = [_tensor(x, device, dtype, channels_last) for x in recipe.inputs]
        self.names = [[f"w{i}_{j}" for j in range(len(layer.weights))] for i, layer in enumerate(recipe.layers)]
        for names, layer in zip(self.names, recipe.layers, strict=True):
            for name, w in zip(names, layer.weights, strict=True):
                self.register_parameter(name, torch.nn.Parameter(_tensor(w, device, dtype, channels_last), False))

    def forward(self, *inputs):
        return self.recipe.run(self.operations, inputs, [[getattr(self, name) for name in own] for own in self.names])

    def arrays(self):
        return [y.cpu().numpy() for y in self(*self.inputs)]


class _PoolWithIndices(torch.autograd.Function):
    """PyTorch cannot export unpooling, so SegNet's users name ONNX's two operators in this way."""

    @staticmethod
    def forward(context, x):
        return OPERATIONS["pool_with_indices"](x)

    @staticmethod
    def symbolic(g, x):
        return g.op("MaxPool", x, kernel_shape_i=[2, 2], strides_i=[2, 2], outputs=2)


class _Unpool(torch.autograd.Function):
    @staticmethod
    def forward(context, x, indices):
        return OPERATIONS["upsample"](x)  # Only the shape counts, and tracing fails in the real one.

    @staticmethod
    def symbolic(g, x, indices):
        return g.op("MaxUnpool", x, indices, kernel_shape_i=[2, 2], strides_i=[2, 2])


@torch.no_grad()
def export(recipe, path):
    """With a free batch."""
    network = Network(recipe, OPERATIONS | {"pool_with_indices": _PoolWithIndices.apply, "unpool": _Unpool.apply})
    names = {"input_names": ["x0"], "output_names": [f"y{i}" for i in range(len(recipe.outputs))]}
    free = {name: {0: "batch"} for ports in names.values() for name in ports}
    with warnings.catch_warnings(action="ignore"), replacing(path) as partial:
        inputs = tuple(network.inputs)
        torch.onnx.export(network.eval(), inputs, partial, **names, dynamic_axes=free, opset_version=17, dynamo=False)


def write_export(name, path):
    torch.set_num_threads(1)
    export(recipe_of(name, 1), path)


@torch.no_grad()
def write_reference(name, batch, path):
    torch.set_num_threads(1)
    outputs = Network(recipe_of(name, batch)).arrays()
    with replacing(path) as partial, open(partial, "wb") as file:
        np.savez(file, *outputs)
