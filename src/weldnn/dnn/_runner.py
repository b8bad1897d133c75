"""The loaded networks behind one `Net`: one for each set of outputs that was asked for lately."""

from weldnn.devices.base import Timings
from weldnn.errors import InputError, ModelError
from weldnn.graph.core import Graph
from weldnn.graph.types import Array, Shape, TensorSpec
from weldnn.net import Net, load
from weldnn.net.lru import Lru
from weldnn.net.signature import declared_shapes, pictures_apart, refuse_sequences

MOST_NETWORKS = 4


def _takes(spec: TensorSpec, shape: Shape) -> bool:
    """Whether a network runs this shape as it is. One that is fixed at batch 1 runs pictures apart."""
    if spec.shape is None or len(spec.shape) != len(shape):
        return True  # Loading again would not help.
    sizes = list(zip(spec.shape, shape, strict=True))[spec.shape[:1] == (1,) :]
    return all(stated == given for stated, given in sizes if isinstance(stated, int))


class Runner:
    def __init__(self, graph: Graph, device: str, precision: str) -> None:
        self.graph, self._device, self._precision = graph, device, precision
        self._networks = Lru[Net](lambda held: len(held) >= MOST_NETWORKS)
        self._network: Net
        self._last: tuple[tuple[str, ...], dict[str, Shape]] | None = None
        self._feeds: dict[str, Array] = {}
        self._timings: Timings | None = None

    def run(self, outputs: tuple[str, ...], feeds: dict[str, Array]) -> dict[str, Array]:
        request = outputs, {name: array.shape for name, array in feeds.items()}
        if request != self._last:
            self._last = self._timings = None
            self._prepare(*request)
        results = self._network.run(feeds)
        self._last, self._feeds = request, feeds
        return results

    def timings(self) -> Timings:
        """Of the latest run's work. They are measured once, because scripts ask after every frame."""
        if self._timings is None and self._last:
            network, shapes = self._network, self._last[1]
            count, batched = pictures_apart({spec.name: spec for spec in network.inputs}, shapes) or (1, [])
            feeds = self._feeds | {name: self._feeds[name][:1] for name in batched}
            self._timings = [(names, seconds * count) for names, seconds in network.profile(feeds)]
        return self._timings or []

    def close(self) -> None:
        self._networks.close()

    def _prepare(self, outputs: tuple[str, ...], shapes: dict[str, Shape]) -> None:
        network = self._networks.get(outputs)
        if network is None or not all(_takes(spec, shapes[spec.name]) for spec in network.inputs):
            network = self._networks.add(outputs, self._load(outputs, shapes))
        self._network, self._device = network, network.device  # So "auto" warns at most once.

    def _load(self, outputs: tuple[str, ...], shapes: dict[str, Shape]) -> Net:
        refuse_sequences(self.graph.select(outputs), "weldnn.dnn")
        try:  # Naming the shapes overrides those that an ONNX file declares, which OpenCV ignores too.
            return load(self.graph, device=self._device, precision=self._precision, outputs=outputs, shapes=shapes)
        except ModelError as error:
            if declared_shapes(self.graph.specs) in (None, shapes):
                raise
            raise InputError(f"the model cannot run on inputs of shapes {shapes}: {error}") from None
