"""The built-in ops that are sweeps. Most jit functions use no other, and so import no other."""

from kernelwise.ops.copies import ConvertLayout, Copy, Permute
from kernelwise.ops.definition import Op
from kernelwise.ops.elementwise import ELEMENTWISE_OPS
from kernelwise.ops.sweeps import FUSED

SWEEP_OPS: dict[str, Op] = {
    op.name: op for op in (*ELEMENTWISE_OPS, Copy(), Permute(), ConvertLayout(), FUSED)
}
