"""Scaled dot-product attention."""

from kernelwise.ops.definition import Op

ATTENTION_OPS: tuple[Op, ...] = ()
