"""Takes other libraries' arrays in, and gives results back in the same kind."""
