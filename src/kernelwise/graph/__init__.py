"""Whole functions: trace, fuse, place buffers, run."""
