"""Loop nests over strided arrays. They are the kernels that a jit function's routines launch."""
