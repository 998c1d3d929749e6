"""Kernels for elementwise ops, casts, copies, permutations and fused chains."""
