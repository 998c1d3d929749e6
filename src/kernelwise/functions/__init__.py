"""The ops' public functions. Each is a signature and a docstring: `ops` has what they mean."""
