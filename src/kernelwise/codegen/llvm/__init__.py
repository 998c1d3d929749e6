"""Compiles IR to machine code. Only this package imports llvmlite."""
