"""Runs candidates on copies of a call's arrays, to validate and to benchmark them."""
