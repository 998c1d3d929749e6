"""Accepts other libraries' arrays, and returns results as arrays of the same library."""
