"""Integer arithmetic for sizing tiles and blocks."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_within(n: int) -> int:
    return 1 << max(1, n).bit_length() - 1


def even_block(extent: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of about `largest` at most that cover an extent."""
    block = ceil_div(extent, ceil_div(extent, max(1, largest)))
    return min(extent, ceil_div(block, multiple) * multiple)


def power_of_two_from(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()
