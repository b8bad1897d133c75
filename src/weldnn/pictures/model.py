"""What a model's file and shapes say about the pictures that it takes and the results that it gives."""

import ast
import contextlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from weldnn import formats
from weldnn.engine.file import is_engine
from weldnn.engine.saved import Engine
from weldnn.errors import InputError, ModelError
from weldnn.formats.source import Source
from weldnn.graph.core import Graph, Node, Value
from weldnn.graph.op import Op
from weldnn.graph.ops.preprocessing import Preprocessing
from weldnn.graph.ops.shape import View
from weldnn.graph.trace import DataDependentShape, specialize
from weldnn.graph.types import Shape
from weldnn.net import signature

Labels = str | os.PathLike[str] | Iterable[str] | None


class Model:
    """A graph with one picture as its input, at one size."""

    def __init__(self, model: Any, weights: Any, outputs: Iterable[str] | None, size: Any) -> None:
        self.engine = Engine(model, weights) if is_engine(model) else None
        """Its plans end at the raw outputs, so only its graph and its settings are of use."""
        graph = self.engine.graph if self.engine else formats.read(model, weights)
        if outputs is not None:
            graph = graph.select([outputs] if isinstance(outputs, str) else outputs)
        specs = list(graph.specs.values())
        stated = (specs[0].declared or specs[0].shape or ()) if len(specs) == 1 else ()
        if len(stated) != 4 or not {stated[1], stated[3]} & {1, 3}:
            raise ModelError(
                f"the model must take one batch of grey or colour pictures, not {', '.join(map(str, specs))}"
            )
        self.input, self.channels_last = specs[0], stated[1] not in (1, 3)
        self.channels: Any = stated[3 if self.channels_last else 1]
        sides: Any = stated[1:3] if self.channels_last else stated[2:]
        self.size: Shape = tuple(sides if size is None else np.resize(size, 2).tolist())
        if not all(isinstance(n, int) for n in self.size):
            raise InputError(f"input {self.input} has a free size: give Preprocessing(size=...)")
        self.graph, shapes = signature.admit_shapes(graph, {self.input.name: self.shape(1)})
        try:
            self._typed = specialize(self.graph, shapes)  # It holds its values' nodes.
            self.outputs = self._typed.outputs
            """Typed, for one picture."""
        except DataDependentShape:
            raise ModelError("the model's shapes depend on its values; export it without its own NMS") from None
        self.darknet = None if self.engine else _darknet_settings(model)
        """Darknet's [net] options, if that is the format."""

    def shape(self, batch: int) -> Shape:
        return (batch, *self.size, self.channels) if self.channels_last else (batch, self.channels, *self.size)

    def describe_outputs(self) -> str:
        return ", ".join(f"{name}: {value.type}" for name, value in self.outputs.items())

    def only_output(self, what: str) -> Value:
        if len(self.outputs) != 1:
            raise ModelError(
                f"{what} takes one output, and the model has {self.describe_outputs()}; outputs= picks one"
            )
        return next(iter(self.outputs.values()))

    def implied(self, fit: str) -> Preprocessing:
        """What the format says. Darknet trains with this fit unless its cfg asks for letterboxing."""
        if self.darknet:
            fit = "letterbox" if self.darknet.flag("letter_box") else fit
            return Preprocessing(fit=fit, mean=0, std=255, bgr=False, fill=128)
        return Preprocessing() if self.input.dtype.kind == "f" else Preprocessing(std=1)

    def followed_by(self, op: Op, inputs: Iterable[Value], names: Iterable[str]) -> Graph:
        """The graph whose outputs are those of one more node."""
        inputs = tuple(inputs)
        results = {name: Value(None, name) for name in names}
        node = Node(op, inputs, tuple(results.values()), ("results",))
        return replace(self.graph, nodes=[*self.graph.nodes, node], outputs=results, output_specs={})

    def labels(self, given: Labels, classes: int, background: bool = False) -> tuple[str, ...]:
        """A name for each class: the given ones, else those in the model's metadata, else the classes' numbers.

        There are 0 classes if the model does not show how many it has.
        """
        if given is None:
            with contextlib.suppress(KeyError, IndexError, ValueError, SyntaxError, TypeError):
                stored = ast.literal_eval(self.graph.metadata["names"])
                return tuple(str(stored[index]) for index in range(classes))
            return tuple(map(str, range(classes)))
        names = _lines(Path(given)) if isinstance(given, str | os.PathLike) else list(map(str, given))
        where = given if isinstance(given, str | os.PathLike) else "labels"
        if len(filled := list(filter(None, names))) in (classes, classes - background) and len(names) != classes:
            names = filled
        if background and len(names) == classes - 1:
            names.insert(0, "background")
        if classes and len(names) != classes:
            message = f"{where}: there are {len(names)} labels for the model's {classes} classes"
            if len(names) < classes:
                raise InputError(message)
            warnings.warn(f"{message}, so the first {classes} are used", RuntimeWarning, stacklevel=3)
        return tuple(names[: classes or None])


def last_step(value: Value) -> Op | None:
    """The operator that computed a typed value, whatever has reshaped it since."""
    while value.node and isinstance(value.node.op, View):
        value = value.node.inputs[0]
    return value.node.op if value.node else None


def _darknet_settings(model: Any) -> Any:
    if isinstance(model, str | bytes | os.PathLike) and formats.kind_of(source := Source.open(model)) == "darknet":
        return formats.reader("darknet").parse(source)[0]
    return None


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().splitlines()]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: labels must be UTF-8 text, one to a line") from None
