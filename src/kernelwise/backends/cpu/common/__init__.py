"""What the CPU's kernel families share: declaring, launching, looping and the cost model."""
