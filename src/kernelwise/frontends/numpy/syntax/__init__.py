"""Finds the syntax tree of a function, from its source or else from its bytecode.

The entry point is `source.definition_of`. This package imports only the standard library.

Without source, `decompile` reads the bytecode into a `flow_graph`. `fold_expressions` and
`structure` rebuild its control flow, and `stack_machine` the code in between. The result counts
only if `equivalence` proves that it compiles to the same graph.
"""
