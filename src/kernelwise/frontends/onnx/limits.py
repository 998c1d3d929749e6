"""Limits that are particular to ONNX. Those on a tensor's size are in `graph.ir.limits`."""

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
MAX_DECIDING_VALUES = 1024  # in an input whose values decide a shape
MAX_PARTS = 1024  # of a window that is summed slice by slice
