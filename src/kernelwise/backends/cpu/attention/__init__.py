"""Scaled dot-product attention: tiles of many queries, and a kernel for a few over a long cache."""
