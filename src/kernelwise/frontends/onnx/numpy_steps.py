"""The functions that an `InNumPy` op may name. Each gives a tuple with an array for each output."""
