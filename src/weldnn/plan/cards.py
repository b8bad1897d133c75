"""A common card of each generation, to plan for and to emulate where there is none."""

import os
from typing import NamedTuple

from weldnn.errors import DeviceError


class Card(NamedTuple):
    sms: int
    shared_memory: int
    """The most bytes that one program may have."""
    cache: int
    """Bytes of L2 cache."""


CARDS = {
    75: Card(40, 64 << 10, 4 << 20),  # T4
    80: Card(108, 163 << 10, 40 << 20),  # A100
    86: Card(82, 99 << 10, 6 << 20),  # RTX 3090
    89: Card(128, 99 << 10, 72 << 20),  # RTX 4090
    90: Card(132, 227 << 10, 50 << 20),  # H100
    100: Card(148, 227 << 10, 126 << 20),  # B200
    120: Card(170, 99 << 10, 96 << 20),  # RTX 5090
}
"""By compute capability."""


def emulated(arch: int, shared_memory: int) -> int | None:
    """A test mode: the older generation that WELDNN_EMULATE asks a GPU with these properties to stand in for."""
    if not (wanted := os.environ.get("WELDNN_EMULATE")):
        return None
    # From sm_90 on, Triton's code runs on one generation only.
    possible = {f"sm_{n}": n for n, card in CARDS.items() if n < min(arch, 90) and card.shared_memory <= shared_memory}
    if wanted not in possible:
        raise DeviceError(f"WELDNN_EMULATE is {wanted!r}, but this GPU can emulate {', '.join(possible) or 'no other'}")
    return possible[wanted]
