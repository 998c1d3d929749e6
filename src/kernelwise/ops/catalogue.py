"""The built-in ops by name."""

from kernelwise.ops.add_index import AddIndex
from kernelwise.ops.convolutions import Conv, ConvTranspose
from kernelwise.ops.definition import Op
from kernelwise.ops.gather import Gather
from kernelwise.ops.normalisations import BatchNorm, LayerNorm, Softmax
from kernelwise.ops.pooling import Pool
from kernelwise.ops.products import Linear, Matmul
from kernelwise.ops.reductions import Reduce
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

_OPS: tuple[Op, ...] = (
    *SWEEP_OPS.values(),
    *(Matmul(), Linear(), Conv(), ConvTranspose()),
    *(Pool("max_pool"), Pool("avg_pool"), BatchNorm(), LayerNorm(), Softmax()),
    *map(Reduce, ("sum", "mean", "max", "min")),
    *(Gather(), AddIndex()),
)
OPS: dict[str, Op] = {op.name: op for op in _OPS}
