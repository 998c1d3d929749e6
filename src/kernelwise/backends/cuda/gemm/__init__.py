"""Kernels for matrix products and convolutions: a tiled implicit GEMM, and cuBLAS."""
