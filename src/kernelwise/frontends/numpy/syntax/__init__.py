"""Finds the syntax tree of a function, from its source or else from its bytecode.

The entry point is `source.definition_of`. This package imports only the standard library.
"""
