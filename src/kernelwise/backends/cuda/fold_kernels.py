"""Reductions and pooling, and products and convolutions that have little to reuse."""

from kernelwise.backends.cuda import folds, launches
from kernelwise.backends.cuda.folding import fold_draft
from kernelwise.backends.cuda.launches import Draft
from kernelwise.backends.cuda.products import as_folds, plain_layout
from kernelwise.codegen.gpu import WIDEST_ACCESS
from kernelwise.core.problem import Problem
from kernelwise.ops.pooling import Pooling


def cuda_reduce(problem: Problem) -> object:
    """The only candidate, so that the bits of a reduction never vary."""
    fold = folds.of_reduction(problem)
    return launches.real_numbers(*fold.factors, fold.ending) and fold_draft(
        fold, 256, WIDEST_ACCESS, len(problem.inputs) + 1
    )


def cuda_direct(problem: Problem, block: int, width: int) -> object:
    """Each output reads its own terms, and the caches serve the overlap."""
    if not (
        answer := plain_layout(problem) and launches.real_numbers(problem.detail.epilogue.expr)
    ):
        return answer
    pools = isinstance(problem.detail, Pooling)
    draft, parts = (Draft(), [folds.of_pooling(problem)]) if pools else as_folds(problem)
    for fold in parts:
        draft += fold_draft(fold, block, width, len(problem.inputs) + 1 + len(draft.extras))
    return draft
