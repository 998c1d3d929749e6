"""Kernels for reductions, and the loop nests and thread teams that other families use too."""
