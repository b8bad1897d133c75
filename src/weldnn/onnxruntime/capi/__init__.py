"""Where onnxruntime keeps its error classes."""

from weldnn.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
