"""Definitions with no input size, or a placeholder."""

import numpy as np
import pytest

import weldnn
from tests.formats.caffe.models import caffemodel, definition, layer, noise, random_blobs
from weldnn import dnn

CONVOLUTIONS = (
    layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 }", "x", "c"),
    layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "c", "p"),
    layer("Softmax", "softmax_param { axis: -3 }", "p", "y"),
)
DENSE = (*CONVOLUTIONS, layer("InnerProduct", "inner_product_param { num_output: 5 }", "y", "z"))
HEADERS = {
    "no shape": 'input: "x"\n',
    "an Input layer without one": 'layer { name: "x" type: "Input" top: "x" }\n',
    "ones": 'input: "x" input_dim: 1 input_dim: 1 input_dim: 1 input_dim: 1\n',
    "zeros": 'input: "x" input_shape { dim: 0 dim: 0 dim: 0 dim: 0 }\n',
    "a free width": 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [-1, -1, 9, -1] } } }\n',
}


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("layers", [CONVOLUTIONS, DENSE], ids=["convolutions", "dense"])
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_the_call_gives_the_size_and_the_weights_the_channels(header, layers, channels):
    x, text = noise(2, channels, 9, 12), "".join([HEADERS[header], *layers]).encode()
    sized = definition(x.shape, *layers)
    weights = caffemodel(random_blobs(sized))
    net, wanted = weldnn.load(text, weights, device="cpu"), weldnn.load(sized, weights, device="cpu").run(x)
    assert (net.inputs[0].shape, net.inputs[0].declared) == (("batch", channels, "height", "width"), None)
    np.testing.assert_equal(net.run(x), wanted)


@pytest.mark.filterwarnings("ignore:.*CPU")
@pytest.mark.parametrize("shape", [(2, 7), (1, 5, 4, 3), (1, 2, 3, 4, 5)])
def test_layers_that_take_any_shape_do(shape):
    net = dnn.readNetFromCaffe(np.frombuffer((HEADERS["no shape"] + layer("ReLU")).encode(), np.uint8))
    net.setInput(noise(*shape))
    np.testing.assert_array_equal(net.forward(), noise(*shape).clip(0))


def test_a_layer_that_counts_axes_fixes_their_number():
    net = weldnn.load((HEADERS["no shape"] + layer("Reduction", "reduction_param { axis: 1 }")).encode(), device="cpu")
    assert net.run(np.ones((2, 5, 2, 3)))["y"].tolist() == [30, 30]
    with pytest.raises(weldnn.InputError, match="cannot take shape"):
        net.run(np.ones((2, 5, 2, 3, 2)))


def test_a_size_that_is_too_small_needs_another():
    text, x = definition((1, 3, 2, 2), *CONVOLUTIONS), noise(1, 3, 6, 6)
    with pytest.raises(weldnn.ModelError, match=r":2: .*larger than the padded input"):
        weldnn.load(text, "random", device="cpu")
    assert weldnn.load(text, "random", device="cpu", shapes=x.shape).run(x)["y"].shape == (1, 4, 2, 2)


def test_a_dense_layer_needs_its_weights_or_a_size():
    text = "".join([HEADERS["no shape"], *DENSE]).encode()
    with pytest.raises(weldnn.ModelError, match=r":5: .*its random weights need the input's size"):
        weldnn.load(text, "random", device="cpu")
    net = weldnn.load(text, caffemodel(random_blobs(definition((1, 3, 6, 6), *DENSE))), device="cpu")
    with pytest.raises(weldnn.WeldnnError, match="the weights take 16 values, not 36"):
        net.run(noise(1, 3, 8, 8))


def test_a_mistake_further_on_is_still_the_error():
    text = "".join([HEADERS["no shape"], *CONVOLUTIONS, layer("ReLU", "relu_param { slop: 1 }", "y", "z")]).encode()
    with pytest.raises(weldnn.ModelError, match=r":5: .*option 'slop'"):
        weldnn.load(text, caffemodel(random_blobs(definition((1, 5, 6, 6), *CONVOLUTIONS))), device="cpu")
