"""Kernels that interpolate an image at given points."""
