"""The graph's nodes, and the builder that makes them."""
