"""Kernels for direct and indirect convolution."""
