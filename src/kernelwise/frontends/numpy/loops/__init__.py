"""Compiles Python statements on NumPy arrays, with their loops and branches, to a routine."""
