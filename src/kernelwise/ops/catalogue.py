"""The built-in ops by name."""

from kernelwise.ops.definition import Op
from kernelwise.ops.sweeps import SWEEP_OPS

OPS: dict[str, Op] = {op.name: op for op in SWEEP_OPS}
