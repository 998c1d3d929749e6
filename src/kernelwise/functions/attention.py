"""Scaled dot-product attention."""

from math import inf

from kernelwise.functions.declare import Array, builtin


@builtin
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Array:
    """softmax(scale * query @ key.T + mask) @ value, for arrays of (..., heads, length, width).

    A boolean mask keeps the keys where it is true, and a float mask is added. With `causal`, query
    i sees keys 0 to i. `scale` is 1 / sqrt(width) by default. If there are fewer key heads than
    query heads, each serves a group of adjacent ones. A query that sees no key gives zeros.
    """


@builtin
def fused_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    bias: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    offsets: Array = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    first_position: int = 0,
    window: tuple[int | None, int | None] = (None, None),
    softcap: float | None = None,
    fill: float = -inf,
    bias_after_mask: bool = False,
    masked_rows: str = "zeros",
) -> Array:
    """`attention` with all that models need. It is not public; graphs use `graph/ir/attention.py`.

    The inputs are (..., heads, length, width), but the result is (..., length, heads, width), so
    that the reshape which merges the heads is free. The scores are made in this order:

    1. `scale * query @ key.T`.
    2. With `softcap`, `softcap * tanh(scores / softcap)`.
    3. `bias`, a float array, is added. With `bias_after_mask`, it is added after the next step.
    4. A float `mask` is added. A boolean one gives `where(mask, scores, fill)`.
    5. Query i stands at position `first_position + i` among the keys. With `causal` it sees no
       later key, and with `window=(left, right)` only so many keys before and after its own. None
       sets no limit. To align the queries with the end of a cache, give the cache's length.

    A key is hidden from a query by step 5, or if the mask, fill or bias gives it -inf. A hidden key
    has no effect, even if it or its value holds NaN. A query whose scores are all -inf gives zeros,
    or with `masked_rows="nan"` the NaN of a spelt-out softmax. With "guarded" it gives zeros, and
    so does a query with a score of NaN or +inf, as behind a guard against NaN weights. A finite
    mask or fill hides nothing, however low it is: the result is what the arithmetic gives, so a row
    that is all the lowest float gives the mean of the values.

    `past_key` and `past_value` come before `key` and `value` along the length, and the mask and
    bias cover both. The two concatenations are then the second and third results, C-contiguous.

    With `offsets`, a vector of integers, the length axis holds several sequences end to end. It is
    cut at each offset, as by `np.split`, and a query sees only the keys of its own sequence. An
    offset is raised to the one before it if it is lower, and is limited to the length.
    """
