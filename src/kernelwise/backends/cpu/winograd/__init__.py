"""Kernels for Winograd convolution."""
