"""The stand-in's kernels. A cubin is the pickled kernel, which is interpreted from its packed parameters."""

import ctypes
import hashlib
import pickle
import re
import struct
from typing import NamedTuple

from tests.stand_in.memory import need
from tests.stand_in.product import ELEMENTS, Binary, Group, Launch, Variable, interpret, interpreting

FAULTY_BIT = 1 << 64 + 21
"""Of a tensor map. Drivers up to CUDA 13.1 may set it for a tensor under 128 KiB, for which it is wrong."""

_FORMATS = {"i32": "<i", "i64": "<q", "fp32": "<f"}
_outcomes = {}
"""What each launch left in memory, by all that it depends on. The interpreter is slow, and tests repeat themselves."""


class TensorMap(NamedTuple):
    """As the driver is told it: the innermost axis first, and strides in bytes."""

    element: str
    address: int
    shape: list[int]
    strides: list[int]
    box: list[int]
    steps: list[int]

    @property
    def is_small(self):
        strides = ELEMENTS[self.element].size, *self.strides
        return sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True)) < 128 << 10

    def check(self):
        need(len(self.shape) <= 5 and all(0 < n <= 1 << 32 for n in self.shape), f"{self} has a bad shape")
        need(all(n % 16 == 0 for n in (self.address, *self.strides)), f"{self} is not aligned")
        need(max(self.box) <= 256 and self.box[0] * ELEMENTS[self.element].size % 16 == 0, f"{self} has a bad box")
        need(all(1 <= step <= 8 for step in self.steps), f"{self} has bad steps")


def _types(parameter):
    if isinstance(parameter, Group):
        return [type for item in parameter.items for type in _types(item)]
    return [parameter.type] if isinstance(parameter, Variable) else []


def _descriptor(type):
    """The element and the box of a tensor descriptor's type."""
    found = re.fullmatch(r"tensordesc<(\w+)\[(.*)\]>", type)
    return found and (found[1], [int(n) for n in found[2].split(",")])


def compile_kernel(kernel, *target):
    boxes = [found[1] for type in _types(kernel.parameters) if (found := _descriptor(type))]
    return Binary(pickle.dumps(kernel), 32 * kernel.warps, 0, tuple((0, *box) for box in boxes))


class Module:
    def __init__(self, cubin):
        self.kernel, self.digest, self.live = pickle.loads(cubin), hashlib.sha1(cubin).digest(), True
        self.allowed = 48 << 10


class Node:
    """A launch in a graph. `tensor_map` gives the one that some bytes stand for."""

    def __init__(self, module, parameters, memory, tensor_map):
        self.module, self.grid = module, (parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ)
        self.shared, self.cluster = parameters.sharedMemBytes, ()
        need(self.shared <= module.allowed, "the kernel is not allowed so much shared memory")
        need(min(self.grid) > 0 and max(self.grid[1:]) < 1 << 16, f"the grid {self.grid} cannot be launched")
        need(parameters.blockDimX == 32 * module.kernel.warps, "the kernel was compiled for other threads")
        self.after, self.blocks, self._values, self._relative = {}, [], [], []
        """`after` has the indices of the nodes that it waits for, and whether the dependency is programmatic."""
        pointers, taken = ctypes.cast(int(parameters.kernelParams), ctypes.POINTER(ctypes.c_void_p)), 0

        def take(format):
            nonlocal taken
            taken += 1
            return struct.unpack(format, ctypes.string_at(pointers[taken - 1], struct.calcsize(format)))[0]

        def relative(address):
            if (block := memory.on_device(address)) not in self.blocks:
                self.blocks.append(block)
            return self.blocks.index(block), address - block.address

        for type in _types(module.kernel.parameters):
            if type.startswith("tensormap"):
                map = tensor_map(take("128s"))
                strides = [*(n // ELEMENTS[map.element].size for n in map.strides[::-1]), 1]
                box = [n // step for n, step in zip(map.box, map.steps, strict=True)]
                self._values.append((map.address, *(rest := (map.shape[::-1], strides, map.steps[::-1], box[::-1]))))
                self._relative.append((relative(map.address), *rest))
            elif found := _descriptor(type):
                (element, box), map = found, tensor_map(take("128s"))
                element = "i8" if element == "fp8e4nv" else element  # The driver knows only bytes.
                shape, strides, steps = [take("<i") for _ in box], [take("<q") for _ in box], map.steps[::-1]
                described = map.element, map.shape[::-1], map.strides[::-1], map.box[::-1]
                steps_apart = [n * step for n, step in zip(box, steps, strict=True)]
                expected = element, shape, [n * ELEMENTS[element].size for n in strides[:-1]], steps_apart
                need(described == expected, f"the kernel expects a tensor map of {expected}, not {described}")
                self._values.append((map.address, shape, strides, steps if max(steps) > 1 else (), ()))
                self._relative.append((relative(map.address), shape, strides, steps))
            else:
                self._values.append(value := take(_FORMATS.get(type, "<Q")))
                self._relative.append(value if type in _FORMATS else relative(value))

    @property
    def seconds(self):
        """Made up, and long enough that the tuner repeats a launch no more than it must."""
        return 200e-6 + 1e-6 * self.grid[0] * self.grid[1] * self.grid[2]

    def run(self):
        launch = Launch(self.module.kernel, self.grid, (), (), (), shared=self.shared, cluster=self.cluster)
        if self.module.kernel.name == "read_pictures":  # It reads memory that no parameter names.
            with interpreting():
                return interpret(launch, self._values)

        def contents():
            return [hashlib.sha1(block.bytes).digest() for block in self.blocks]

        key = self.module.digest, self.grid, repr(self._relative), *(before := contents())
        if key not in _outcomes:
            with interpreting():
                interpret(launch, self._values)
            changed = [index for index, digest in enumerate(contents()) if digest != before[index]]
            _outcomes[key] = {index: self.blocks[index].bytes.copy() for index in changed}
        for index, array in _outcomes[key].items():
            self.blocks[index].bytes[:] = array
