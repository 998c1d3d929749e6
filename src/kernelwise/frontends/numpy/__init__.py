"""Traces Python functions of NumPy arrays."""
