"""Compiles whole functions: simplifies a graph, fuses it, plans its layouts and links it."""
