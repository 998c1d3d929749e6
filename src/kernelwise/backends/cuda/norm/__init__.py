"""Kernels for softmax and the normalisations."""
