"""Chooses the layout of every step of a lowered graph. docs/layouts.md describes the method."""
