"""The conformance kit for kernel authors."""

from kernelwise.testing.conformance import check_kernel

__all__ = ["check_kernel"]
