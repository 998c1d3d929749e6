"""Limits that are particular to ONNX. Those on a tensor's size are in `graph.ir.limits`."""

MAX_FILE_BYTES = 2 << 30  # protobuf's own limit
MAX_INLINED_NODES = 500_000  # that a model's own functions expand to
MAX_NESTING = 32  # of a model's own functions
MAX_SUMMED_TAPS = 1024  # of a window that is summed slice by slice
