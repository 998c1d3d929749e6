"""The types that every other layer shares. Nothing here generates or chooses a kernel."""
