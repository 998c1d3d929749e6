"""An interpreter of Python that sees all that a function reads, and lets it change nothing."""
