"""Decides which candidate serves a problem, and when to measure."""
