"""Kernels that pick elements by index."""
