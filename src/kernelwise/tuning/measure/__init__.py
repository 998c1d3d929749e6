"""Runs candidates on trial arrays, to validate and to time them."""
