"""Which kernels may run a problem, which of them are right, and which is fastest."""
