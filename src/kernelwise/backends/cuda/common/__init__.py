"""What the CUDA kernel families share: addressing, launches and the cost model's rates."""
