"""Making small models, and running them in weldnn and OpenCV."""

import numpy as np
import pytest

import weldnn
from weldnn.formats import caffe
from weldnn.formats.caffe.binary import net_message
from weldnn.formats.source import Source
from weldnn.graph.builder import Builder


def layer(type, options="", bottoms="x", tops="y", name=None):
    ends = [f'{end}: "{blob}"' for end, blobs in (("bottom", bottoms), ("top", tops)) for blob in blobs.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{type}" {" ".join(ends)} {options} }}\n'


def definition(inputs, *layers):
    """One line for each input, then one for each layer. A lone shape is that of the input "x"."""
    shapes = inputs if isinstance(inputs, dict) else {"x": inputs}
    dims = {name: " ".join(f"dim: {n}" for n in shape) for name, shape in shapes.items()}
    return "".join([*(f'input: "{name}" input_shape {{ {dims[name]} }}\n' for name in shapes), *layers]).encode()


def random_blobs(text):
    return {found.name: found.blobs for found in caffe.layers(Source.open(text), "random") if found.blobs}


def caffemodel(blobs, old_form=False):
    net = net_message()()
    for name, arrays in blobs.items():
        stored = (net.layers if old_form else net.layer).add(name=name.encode())
        for array in map(np.asarray, arrays):
            blob = stored.blobs.add(data=[array.astype("<f4").tobytes()])
            if old_form:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, *array.shape)[-4:]
            else:
                blob.shape.dim.extend(array.shape)
    return net.SerializeToString() if blobs else None


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def apply(op, arrays, device, count=1):
    b = Builder()
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    outputs = b.apply_many(op, [b.input(name, x.shape, x.dtype) for name, x in feeds.items()], count)
    graph = b.build({f"y{i}": value for i, value in enumerate(outputs)})
    return list(weldnn.load(graph, device=device).run(feeds).values())


def opencv_net(text, weights=None):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("only OpenCV 4 reads Caffe models")
    net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(part, np.uint8) for part in (text, weights) if part))
    net.enableFusion(False)
    net.enableWinograd(False)
    return net


def run_opencv(net, feeds, layers):
    for name, array in feeds.items():
        net.setInput(array, name)
    return net.forward(list(layers))


def assert_close(actual, expected, tolerance=1e-4):
    """To within a fraction of the largest value, which must not be zero."""
    largest = np.abs(expected).max()
    assert actual.shape == expected.shape
    assert 0 < largest < np.inf
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
