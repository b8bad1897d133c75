"""What is measured."""

from typing import NamedTuple

from benchmarks.networks import CLASSICS, NETWORKS, OPERATORS, TRANSFORMERS, recipe_of


class Case(NamedTuple):
    name: str
    batch: int
    precision: str = "fp16"

    @classmethod
    def parse(cls, text):
        name, batch, *precision = text.split(":")
        if name not in NETWORKS | OPERATORS:
            raise ValueError(name)
        return cls(name, int(batch), *precision)

    @property
    def is_operator(self):
        return self.name in OPERATORS

    def recipe(self):
        return recipe_of(self.name, self.batch)

    def __str__(self):
        return f"{self.name}:{self.batch}:{self.precision}"


_BATCHES = {"resnet50": (1, 64), "mobilenet_v2": (1, 64), "yolov4": (1, 8)}

GROUPS = {
    "networks": [Case(name, batch) for name in CLASSICS for batch in _BATCHES.get(name, (1,))],
    "transformers": [Case(name, batch) for name in TRANSFORMERS for batch in (1, 32)],
    "precisions": [Case("resnet50", batch, precision) for precision in ("fp32", "tf32") for batch in (1, 64)],
    "operators": [Case(name, 16) for name in OPERATORS],
}
