"""Names what is in a photo, with a trained ResNet-50 that is built straight from its safetensors file.

Without a photo, it takes scikit-image's sample of a cat. The first run downloads the model (about 100 MB).
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import weldnn

MODEL = "microsoft/resnet-50"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def download():
    """The model's weights by name, and its configuration. Once they are cached, the network is not used."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from safetensors.numpy import load_file

    def fetch(name):
        cached = try_to_load_from_cache(MODEL, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(MODEL, name))

    return load_file(fetch("model.safetensors")), json.loads(fetch("config.json").read_bytes())


def resnet(weights, depths):
    """The graph from normalised pictures to class probabilities. `depths` has the number of blocks in each stage."""
    b = weldnn.Builder()

    def conv_norm(x, name, stride=1):
        filters = weights[f"{name}.convolution.weight"]
        norm = [weights[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        with b.layer(name):
            return b.batch_norm(b.conv(x, filters, stride=stride, padding=filters.shape[-1] // 2), *norm)

    def relu(x):
        return b.activation(x, "relu")

    x = b.input("pictures", ("batch", 3, 224, 224), declared=(1, 3, 224, 224))
    x = b.max_pool(relu(conv_norm(x, "resnet.embedder.embedder", stride=2)), 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = f"resnet.encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage > 0 and index == 0 else 1
            shortcut = conv_norm(x, f"{block}.shortcut", stride) if index == 0 else x
            x = relu(conv_norm(x, f"{block}.layer.0"))
            x = relu(conv_norm(x, f"{block}.layer.1", stride))
            x = relu(conv_norm(x, f"{block}.layer.2") + shortcut)
    logits = b.linear(b.flatten(b.global_pool(x)), weights["classifier.1.weight"], weights["classifier.1.bias"])
    return b.build({"probabilities": b.softmax(logits)})


def open_photo(path):
    """An upright RGB picture: the file's, or without one, the sample."""
    if path is None:
        from skimage import data

        return Image.fromarray(data.chelsea())
    with Image.open(path) as stored:
        photo = ImageOps.exif_transpose(stored)
    if photo.mode.startswith("I"):  # Pillow clips 16-bit grey to 255 when it converts.
        photo = Image.fromarray((np.asarray(photo) // 257).astype(np.uint8))
    return photo.convert("RGB")


def preprocess(photo):
    """A batch of one, as the model was evaluated: the middle 224 pixels of 256, normalised."""
    square = ImageOps.fit(photo, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].copy()


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path)
    parser.add_argument("--device", default="auto", help="auto, cuda, cuda:N or cpu")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "tf32", "fp16", "bf16"])
    parser.add_argument("--tune", action="store_true", help="time candidate kernels first; the result is cached")
    args = parser.parse_args(arguments)

    try:
        x = preprocess(open_photo(args.photo))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"{args.photo}: cannot read the photo: {getattr(error, 'strerror', None) or error}")
    try:
        weights, config = download()
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        sys.exit(f"cannot get {MODEL} from Hugging Face: {error}")

    graph = resnet(weights, config["depths"])
    try:
        net, loading = timed(lambda: weldnn.load(graph, device=args.device, precision=args.precision, tune=args.tune))
        with net:
            probabilities = net.run(x)["probabilities"][0]
            seconds = statistics.median(timed(lambda: net.run(x))[1] for _ in range(9))
    except weldnn.WeldnnError as error:
        sys.exit(str(error))

    print(f"{args.photo or 'The sample photo'}, by {MODEL}:")
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:7.1%}  {config['id2label'][str(index)]}")
    print(f"Device: {net.device}")
    print(f"Time: {seconds * 1e3:.2f} ms a picture, after {loading:.1f} s to load")


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *where: f"{message}\n"
    main()
