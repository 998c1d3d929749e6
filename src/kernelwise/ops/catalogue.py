"""The built-in ops by name."""

from kernelwise.ops.add_index import AddIndex
from kernelwise.ops.attention import ATTENTION_OPS
from kernelwise.ops.convolutions import Conv, ConvTranspose
from kernelwise.ops.definition import Op
from kernelwise.ops.gather import Gather
from kernelwise.ops.normalisations import NORMALISATIONS
from kernelwise.ops.pooling import Pool
from kernelwise.ops.products import Linear, Matmul
from kernelwise.ops.recurrent import RECURRENT_OPS
from kernelwise.ops.reductions import REDUCTIONS
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

_OPS: tuple[Op, ...] = (
    *SWEEP_OPS.values(),
    *(Matmul(), Linear(), Conv(), ConvTranspose()),
    *(Pool("max_pool"), Pool("avg_pool")),
    *NORMALISATIONS,
    *REDUCTIONS,
    *RECURRENT_OPS,
    *ATTENTION_OPS,
    *(Gather(), AddIndex()),
)
OPS: dict[str, Op] = {op.name: op for op in _OPS}
