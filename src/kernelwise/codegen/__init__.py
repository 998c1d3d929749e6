"""The kernel language, vector maths, targets and the object cache.

Importing this package does not load LLVM: `llvm.py` does, when a kernel is first needed.
"""
