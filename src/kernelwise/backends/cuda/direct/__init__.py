"""The kernel for pooling, and for products and convolutions that have little data to reuse."""
