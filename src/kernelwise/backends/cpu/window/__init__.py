"""Kernels that slide a window over each channel alone: depthwise convolution and pooling."""
