"""Limits that are particular to ONNX. Those on a tensor's size are in `graph.ir.limits`."""

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
MAX_STATIC_VALUES = 1024  # in an input whose values decide a shape
MAX_SUMMED_TAPS = 1024  # of a window that is summed slice by slice
