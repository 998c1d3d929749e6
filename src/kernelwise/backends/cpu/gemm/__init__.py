"""Kernels for matrix products, and the GEMM microkernel that convolutions use too."""
