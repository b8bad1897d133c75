"""What is measured."""

from typing import NamedTuple

from benchmarks.networks import NETWORKS, OPERATORS, recipe_of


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

    @property
    def has_peers(self):
        """They take floats, and have no 8 bits."""
        return self.precision not in ("int8", "fp8") and not self.name.endswith("uint8")

    def recipe(self):
        return recipe_of(self.name, self.batch)

    def __str__(self):
        return f"{self.name}:{self.batch}:{self.precision}"


_BATCHES = {
    "resnet50": (1, 64),
    "mobilenet_v2": (1, 64),
    "efficientnet_b0": (1,),
    "densenet121": (32,),
    "yolov4": (1, 8),
    "yolov4_tiny": (1,),
    "yolo11n": (1, 32),
    "segnet": (1,),
    "style": (1,),
    "r3d18": (1,),
    "vit_b16": (1, 32),
    "convnext_t": (1, 32),
}
_EIGHT_BITS = ("resnet50_uint8", 64), ("resnet50_uint8", 128), ("resnet50_uint8", 256), ("yolov4", 8)

GROUPS = {
    "networks": [Case(name, batch) for name, batches in _BATCHES.items() for batch in batches],
    "int8": [Case("resnet50_uint8", 64), *(Case(*sizes, "int8") for sizes in _EIGHT_BITS)],
    "fp8": [Case(*sizes, "fp8") for sizes in _EIGHT_BITS],
    "precisions": [Case("resnet50", batch, precision) for precision in ("fp32", "tf32") for batch in (1, 64)],
    "operators": [Case(name, 16) for name in OPERATORS],
}
