"""Integer arithmetic for sizing tiles and blocks."""

from kernelwise.core.arrays.sizes import maximum, minimum


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most n, and at least 1."""
    return 1 << max(1, n).bit_length() - 1


def even_block(extent: int, largest: int, multiple: int = 1) -> int:
    """The block size that splits an extent into the fewest equal blocks of at most `largest`.

    It is then rounded up to `multiple`, so it may exceed `largest`.
    """
    block = ceil_div(extent, ceil_div(extent, maximum(1, largest)))
    return minimum(extent, ceil_div(block, multiple) * multiple)


def ceil_power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << max(0, n - 1).bit_length()
