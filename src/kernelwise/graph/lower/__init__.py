"""Lowers a graph to steps over buffers, and links the steps' plans into one program."""
