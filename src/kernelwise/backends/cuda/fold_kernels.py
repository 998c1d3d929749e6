"""Reductions and pooling, and products and convolutions that have little to reuse."""

from kernelwise.backends.cuda import folds, launches
from kernelwise.backends.cuda.folding import fold_draft
from kernelwise.backends.cuda.launches import Draft
from kernelwise.backends.cuda.products import as_folds
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.pooling import Pooling


def cuda_reduce(problem: Problem) -> Draft:
    """The only candidate, so that the bits of a reduction never vary."""
    fold = folds.of_reduction(problem)
    launches.require_real(*fold.factors, fold.ending)
    return fold_draft(fold, len(problem.inputs) + 1)


def cuda_direct(problem: Problem, block: int, pack_bytes: int) -> Draft:
    """Each output reads its own terms, and the caches serve the overlap."""
    launches.require_plain_layout(problem)
    launches.require_real(problem.detail.epilogue.expr)
    pools = isinstance(problem.detail, Pooling)
    draft, parts = (Draft(), [folds.of_pooling(problem)]) if pools else as_folds(problem)
    for fold in parts:
        draft += fold_draft(fold, draft.spare_slot(problem), block, pack_bytes)
    return draft
