"""Runs a function as routines, with the statements that no routine can have in between."""
