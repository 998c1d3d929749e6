"""The cost model's rates. They are round figures from data sheets, and only rank candidates."""

from kernelwise.core.arrays.sizes import example

LAUNCH_SECONDS = 8e-6
BYTES_PER_SECOND = 1.5e12
INSTRUCTIONS_PER_SECOND = 1e13  # of all threads together
THREADS_TO_FILL = 1 << 16  # With fewer threads, a large GPU waits for its memory.
PROCESSORS = 108
SECTOR_BYTES = 32  # the smallest read from global memory
TRANSFER_BYTES_PER_SECOND = 1.2e10  # to or from pageable host memory


def roofline(moved: float, instructions: float, threads: float = THREADS_TO_FILL) -> float:
    """Predicts the seconds of a launch that moves `moved` bytes, at any sizes' examples."""
    moved, instructions, threads = example(moved), example(instructions), example(threads)
    busy = max(moved / BYTES_PER_SECOND, instructions / INSTRUCTIONS_PER_SECOND)
    return LAUNCH_SECONDS + busy * max(1, THREADS_TO_FILL / max(threads, 1))
