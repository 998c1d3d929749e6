"""What each op means: its shape and dtype rule, reference, work count and tolerance."""
