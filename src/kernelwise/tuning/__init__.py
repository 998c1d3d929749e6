"""Which kernels may run a problem, and which of them does."""
