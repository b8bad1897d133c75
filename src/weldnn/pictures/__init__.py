"""The classes of `weldnn.vision`."""
