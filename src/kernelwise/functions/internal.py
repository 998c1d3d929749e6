"""Ops that only models use."""

from kernelwise.functions.declare import Array, builtin


@builtin
def gather(x: Array, indices: Array, axis: int = 0, out: Array = None) -> Array:
    """The slices of x at a list of indices along an axis."""


@builtin
def add_index(x: Array, out: Array = None) -> Array:
    """`x + arange(len(x))`, for one axis of int64."""


@builtin
def scatter(
    x: Array,
    indices: Array,
    updates: Array,
    axis: int = 0,
    reduction: str = "none",
    out: Array = None,
    *,
    span: int = 1,
) -> Array:
    """x, with its slices at a list of indices replaced by the updates or combined with them."""


@builtin
def accumulate(
    x: Array,
    axis: int = 0,
    operation: str = "add",
    exclusive: bool = False,
    reverse: bool = False,
    out: Array = None,
) -> Array:
    """Running sums or products. An exclusive one leaves out the element at its own place."""


@builtin
def nonzero(mask: Array, count: int = 0, out: Array = None) -> Array:
    """The coordinates of the first `count` set elements, with a row for each axis."""


@builtin
def arg_extreme(
    x: Array, axis: int = 0, largest: bool = True, last: bool = False, out: Array = None
) -> Array:
    """`argmax` or `argmin`, keeping the axis. `last` picks the last of equal elements."""


@builtin
def top_k(x: Array, k: int = 1, largest: bool = True, out: Array = None) -> Array:
    """The k largest or smallest elements along the last axis, and their indices."""


@builtin
def sort_rows(x: Array, out: Array = None) -> Array:
    """The order that sorts a matrix's rows, and where in that order a new row starts."""


@builtin
def suppress_boxes(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    score_threshold: Array = None,
    limit: Array = None,
    most: int = 0,
    centred: bool = False,
    out: Array = None,
) -> Array:
    """Non-maximum suppression. A box is two corners, or if `centred` a centre and a size."""


@builtin
def grid_sample(
    x: Array,
    grid: Array,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    out: Array = None,
) -> Array:
    """x at the grid's points, whose coordinates run from -1 to 1 and name the last axis first."""


@builtin
def roi_align(
    x: Array,
    regions: Array,
    images: Array,
    size: tuple[int, int] = (1, 1),
    scale: float = 1.0,
    samples: int = 0,
    mode: str = "avg",
    half_pixel: bool = True,
    out: Array = None,
) -> Array:
    """Regions of a channels-last x, pooled to `size`. With 0 `samples`, each pixel has one."""


@builtin
def max_pool_indices(
    x: Array,
    windows: tuple[tuple[int, ...], ...] = (),
    column_major: bool = False,
    out: Array = None,
) -> Array:
    """The flat index in x of each window's largest element."""


@builtin
def integer_linear(x: Array, weight: Array, zero: Array, out: Array = None) -> Array:
    """`(x - zero) @ weight.T` in int32, for a uint8 x and an int8 weight."""


@builtin
def integer_conv(
    x: Array,
    weight: Array,
    zero: Array,
    out: Array = None,
    *,
    stride: tuple[int, ...] = (1,),
    padding: tuple[tuple[int, int], ...] = ((0, 0),),
    dilation: tuple[int, ...] = (1,),
    groups: int = 1,
) -> Array:
    """`conv(x - zero, weight)` in int32, for a channels-last uint8 x and an int8 weight."""


@builtin
def quantised_linear(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array = None,
    out: Array = None,
    *,
    outputs: int = 1,
    block: int = 32,
    code_dtype: str = "int8",
    rounds_x: bool = False,
) -> Array:
    """`x @ weight.T`, for a weight that is held as packed codes, with a scale for each block."""
