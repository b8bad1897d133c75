"""Arrays in .npy and .npz files. Nothing is ever pickled or unpickled."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli.options import GivenShapes, full_shapes
from weldnn.errors import InputError
from weldnn.files import check_targets, writing_results
from weldnn.graph.core import Graph
from weldnn.graph.types import Array, Shape, TensorSpec, is_bfloat16, is_float
from weldnn.net import signature

SUFFIXES = (".npy", ".npz")
MAGICS = np.lib.format.MAGIC_PREFIX, b"PK"


def read(path: Path) -> Array | dict[str, Array]:
    """The content decides which kind of file it is. A lone array that was saved without a name stays without."""
    with path.open("rb") as file:
        if not (start := file.peek(6)):
            raise InputError(f"{path}: the file is empty")
        if not start.startswith(MAGICS):
            raise InputError(f"{path}: this is not a .npy or .npz file; save the input with numpy.save")
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy, zipfile, zlib and the header's parser each have errors of their own.
            reason = "it holds Python objects, which are never unpickled" if "allow_pickle" in str(error) else error
            raise InputError(f"{path}: cannot read the array: {reason}") from None
    if isinstance(arrays, dict) and not (arrays and all(isinstance(one, np.ndarray) for one in arrays.values())):
        raise InputError(f"{path}: this archive is not a .npz file of arrays; save the input with numpy.savez")
    return arrays["arr_0"] if isinstance(arrays, dict) and list(arrays) == ["arr_0"] else arrays


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Names the file whose arrays do not suit the network."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def itemized(results: Mapping[str, Any]) -> dict[str, Array]:
    """With a sequence's items as `name[0]`, `name[1]` and so on."""
    arrays: dict[str, Array] = {}
    for name, y in results.items():
        arrays |= {f"{name}[{index}]": item for index, item in enumerate(y)} if isinstance(y, list) else {name: y}
    return arrays


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """The file appears whole or not at all. Its format has no bfloat16, so that becomes float32."""
    arrays = {name: x.astype(np.float32) if is_bfloat16(x.dtype) else x for name, x in arrays.items()}
    with writing_results(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, *arrays.values(), allow_pickle=False)  # type: ignore[misc, arg-type]
        else:
            # Not `savez`, which takes names as keywords and so cannot store a tensor called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)


def destinations(inputs: Sequence[Path], output: Path, protected: Iterable[Path]) -> list[Path]:
    """Where each input's results go. None of these is an input, a protected file or another's destination."""
    if output.suffix.lower() in SUFFIXES and not output.is_dir():
        if len(inputs) > 1:
            raise InputError(f"--output {output} is one file, and there are {len(inputs)} inputs: give a folder")
        paths = [output]
    elif output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is neither a folder nor a .npy or .npz file")
    else:
        paths = [output / f"{path.stem}.npz" for path in inputs]
    check_targets({"--output": zip(paths, inputs, strict=True)}, (*inputs, *protected))
    return paths


def sample(graph: Graph, path: Path | None, given: GivenShapes | None) -> dict[str, Array]:
    """An input to try a model on: a file's arrays, or else random numbers."""
    if not path:
        shapes = full_shapes(graph.specs, given)
        return {name: _random(spec, shapes[name]) for name, spec in graph.specs.items()}
    if given is not None:
        raise InputError(f"{path} has its own shape, so leave --shape out")
    stored = read(path)
    with blaming(path):
        feeds = signature.as_feeds(graph.specs, stored)
        signature.as_shapes(graph.specs, {name: array.shape for name, array in feeds.items()})
    return feeds


def _random(spec: TensorSpec, shape: Shape) -> Array:
    """Bytes are taken for pixels. Other integers may be indices, for which only zero is safe."""
    uniform = np.random.default_rng(0).random(shape, np.float32)
    scale = 1 if is_float(spec.dtype) else 255 if spec.dtype == np.uint8 else 0
    return np.asarray(uniform * scale).astype(spec.dtype)
