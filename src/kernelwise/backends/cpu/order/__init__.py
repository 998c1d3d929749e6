"""Kernels that find the best elements, or sort."""
