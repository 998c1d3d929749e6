"""The callable objects behind ops and jit functions."""
