"""Kernels for elementwise ops, casts, copies and transposes."""
