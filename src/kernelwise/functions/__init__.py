"""The ops' public functions. Each is a signature and a docstring; `ops` defines the meaning."""

from kernelwise.functions import elementwise, internal, layout, network, reductions

__all__ = ["elementwise", "internal", "layout", "network", "reductions"]
