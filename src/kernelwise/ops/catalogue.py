"""The built-in ops by name."""

from kernelwise.ops.accumulate import Accumulate
from kernelwise.ops.add_index import AddIndex
from kernelwise.ops.attention import ATTENTION_OPS
from kernelwise.ops.convolutions import Conv, ConvTranspose
from kernelwise.ops.definition import Op
from kernelwise.ops.gather import Gather
from kernelwise.ops.integer_products import IntegerConv, IntegerLinear
from kernelwise.ops.nonzero import Nonzero
from kernelwise.ops.normalisations import NORMALISATIONS
from kernelwise.ops.ordering import ArgExtreme, SortRows, TopK
from kernelwise.ops.pool_indices import MaxPoolIndices
from kernelwise.ops.pooling import Pool
from kernelwise.ops.products import Linear, Matmul
from kernelwise.ops.quantised_linear import QuantisedLinear
from kernelwise.ops.recurrent import RECURRENT_OPS
from kernelwise.ops.reductions import REDUCTIONS
from kernelwise.ops.resampling import GridSample, RoiAlign
from kernelwise.ops.scatter import Scatter
from kernelwise.ops.suppression import SuppressBoxes
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

_OPS: tuple[Op, ...] = (
    *SWEEP_OPS.values(),
    *(Matmul(), Linear(), Conv(), ConvTranspose()),
    *(IntegerLinear(), IntegerConv(), QuantisedLinear()),
    *(Pool("max_pool"), Pool("avg_pool")),
    *NORMALISATIONS,
    *REDUCTIONS,
    *RECURRENT_OPS,
    *ATTENTION_OPS,
    *(Gather(), AddIndex(), Scatter(), Accumulate(), Nonzero()),
    *(ArgExtreme(), TopK(), SortRows(), SuppressBoxes(), MaxPoolIndices()),
    *(GridSample(), RoiAlign()),
)
OPS: dict[str, Op] = {op.name: op for op in _OPS}

RESERVED_NAMES = frozenset(
    """abs add astype avg_pool batch_norm clamp conv conv_transpose convert_layout copy divide erf
    exp floor fused gather gelu hardswish layer_norm linear log matmul max max_pool maximum mean min
    minimum multiply negative permute power relu rint sigmoid silu softmax sqrt subtract sum tanh
    where""".split()  # noqa: SIM905
)
"""The ops of version 0.1. This never grows, since users' ops may have taken any other name."""
