"""Products with a quantised weight, which is decoded inside the kernel."""
