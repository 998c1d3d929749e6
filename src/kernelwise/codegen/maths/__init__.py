"""Arithmetic, casts and transcendental functions, written in the kernel language."""
