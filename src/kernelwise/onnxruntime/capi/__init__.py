"""The error classes, at the path where ONNX Runtime has them."""

from kernelwise.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
