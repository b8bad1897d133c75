"""The errors that weldnn raises to its callers."""

import functools


class WeldnnError(Exception):
    """The base of every error that weldnn raises."""


class ModelError(WeldnnError):
    """The model cannot be read, is inconsistent, or uses something unsupported."""


class InputError(WeldnnError):
    """An argument or an input array does not suit the network."""


class DeviceError(WeldnnError):
    """The GPU or its driver is missing, out of memory or has failed."""


class OutOfMemoryError(DeviceError):
    """The GPU's memory, or the host's pinned memory, has run out."""


@functools.cache
def joined(ours: type, *others: type) -> type[Exception]:
    """An error class that is another library's too, for the modules that stand in for that library."""
    kinds = dict.fromkeys([ours, *others])
    bases = tuple(kind for kind in kinds if not any(kind in other.__mro__[1:] for other in kinds))
    # Pickle cannot find a class that was made here, so another process gets the plain one.
    return type(ours.__name__, bases, {"__module__": ours.__module__, "__reduce__": lambda error: (ours, error.args)})
