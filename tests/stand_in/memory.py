"""The stand-in's device memory, which is on the host, and the host memory that is pinned for it."""

import ctypes
import mmap

import numpy as np

POISON = 0xFF
"""NaN in every float type."""


class Misuse(Exception):
    """What a real driver would refuse, or punish now and then."""


def need(condition, complaint):
    if not condition:
        raise Misuse(complaint)


def at(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Block:
    def __init__(self, array):
        self.bytes, self.address, self.live = array, array.ctypes.data, True

    def holds(self, address, nbytes):
        return self.address <= address and address + nbytes <= self.address + self.bytes.size


class Memory:
    def __init__(self):
        self.device, self.pinned, self._freed = {}, {}, []

    @property
    def used(self):
        return sum(block.bytes.size for block in self.device.values())

    def allocate(self, nbytes):
        block = Block(np.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), np.uint8))
        block.bytes[:], self.device[block.address] = POISON, block
        return block

    def free(self, block):
        """Its pages are kept, so that its address is never given out again."""
        block.bytes[:], block.live = POISON, False
        self._freed.append(self.device.pop(block.address))

    def on_device(self, address, nbytes=0):
        """The allocation that these bytes are in."""
        for block in self.device.values():
            if block.address <= address < block.address + block.bytes.size and block.holds(address, nbytes):
                return block
        need(not any(block.holds(address, 1) for block in self._freed), f"{address:#x} is used after it was freed")
        raise Misuse(f"{nbytes} bytes at {address:#x} are not within an allocation")

    def pinned_at(self, address, nbytes):
        return next((block for block in self.pinned.values() if block.holds(address, nbytes)), None)
