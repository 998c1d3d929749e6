"""Kernels for direct, indirect and narrow convolution, and the geometry that pooling shares."""
