"""The stage of a layer that the user's Python computes, whatever the device."""

from collections.abc import Mapping

from weldnn.devices.base import Timings
from weldnn.devices.cpu import CpuProgram
from weldnn.graph.types import Array

ON_HOST = "(on the host)"
"""Follows the layer's name in a profile."""


class HostProgram(CpuProgram):
    def profile(self, feeds: Mapping[str, Array]) -> Timings:
        return [((*names, ON_HOST), seconds) for names, seconds in super().profile(feeds)]
