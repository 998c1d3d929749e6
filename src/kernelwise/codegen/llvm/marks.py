"""Comments at the start of a module's IR that say how it is to be compiled."""

WHOLE_PIPELINE = "; optimise fully"
"""For code that follows a user's statements, and so was not written to need no optimising."""
