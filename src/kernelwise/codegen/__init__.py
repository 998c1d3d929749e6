"""The kernel language, vector maths, targets and the compiler.

Importing this package does not load LLVM: `llvm.compiler` does, when a kernel is first needed.
"""
