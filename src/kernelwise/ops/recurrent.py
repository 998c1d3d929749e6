"""Recurrent layers."""

from kernelwise.ops.definition import Op

RECURRENT_OPS: tuple[Op, ...] = ()
