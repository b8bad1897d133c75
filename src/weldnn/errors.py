"""The errors that weldnn raises to its callers."""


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
