"""The kernel language: Python that writes LLVM IR."""
