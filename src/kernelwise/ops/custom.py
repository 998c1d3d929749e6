"""A user's op. Its body is the reference, and the only thing that knows its result's shape."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.errors import ArgumentTypeError
from kernelwise.core.kernels.problem import UNKNOWN, Operand, Problem
from kernelwise.core.system import digests
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.core.system.locks import cached_property
from kernelwise.ops.definition import NoReference, Op, ProblemKey, Work, coarsest, store_in_out

# Kernels may sum in any order, so about three fifths of the digits must agree.
_DIGITS_THAT_MUST_AGREE = 0.6

FLOATS = "<floats>"
"""The option of a traced call that names the inputs which stand for Python floats."""


class CustomOp(Op):
    kind = "custom"
    builtin = False
    scalar_results = True

    def __init__(self, name: str, body: Callable[..., Any]) -> None:
        self.name, self.body = name, body
        self.signature = inspect.signature(body)
        parameters = [p for p in self.signature.parameters.values() if p.name != "out"]
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ArgumentTypeError(
                    f"{name}: an op must name each of its arguments, but it has {parameter}"
                )
        self.operands = tuple(p.name for p in parameters)  # any of them may be given an array
        self._positional = [p.name for p in parameters if p.kind == p.POSITIONAL_ONLY]
        # A body may decline for an option or a shape, so that says nothing about other calls.
        self._declined: BoundedCache[ProblemKey, bool] = BoundedCache(1024)
        out = self.signature.parameters.get("out")
        if out is None:
            out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
            self.signature = self.signature.replace(parameters=[*parameters, out])
        elif out.default is not None:
            raise ArgumentTypeError(
                f"{name}: an op's body returns its result, so its `out` must default to None"
            )

    @cached_property
    def code(self) -> str:  # type: ignore[override]
        return digests.digest(self.body)

    def describe(self, problem: Problem[None], out: Operand | None) -> None:
        if floats := problem.options.get(FLOATS):
            problem.options = {n: value for n, value in problem.options.items() if n != FLOATS}
            pairs = zip(problem.names, problem.inputs, strict=True)
            problem.inputs = tuple(Operand.of(1.5) if name in floats else x for name, x in pairs)
        if isinstance(layout := problem.options.get("layout"), str | Layout):
            problem.layout = str(layout)

    def call_body(self, arguments: Mapping[str, Any]) -> Any:
        keywords = {name: arguments[name] for name in self.operands if name not in self._positional}
        return self.body(*(arguments[name] for name in self._positional), **keywords)

    def has_reference(self, problem: Problem) -> bool:
        return not (self._declined and self._declined.get(self.profile(problem)))

    def reference(self, problem: Problem, inputs: Sequence[Any]) -> Any:
        try:
            return self.call_body(
                {**problem.options, **dict(zip(problem.names, inputs, strict=True))}
            )
        except (NotImplementedError, TypeError) as error:
            infos = [dtypes.lookup(operand.dtype) for operand in problem.inputs]
            if isinstance(error, TypeError) and all(info is None or info.builtin for info in infos):
                raise
            self._declined.put(self.profile(problem), True)
            raise NoReference from error

    def work(self, problem: Problem) -> Work:
        return super().work(problem)._replace(flops=0)

    def effort(self, problem: Problem) -> float:
        return sum(operand.distinct_bytes for operand in problem.inputs)

    def numpy(self, arguments: Mapping[str, Any]) -> Any:
        return store_in_out(self.call_body(arguments), arguments["out"])

    def profile(self, problem: Problem) -> ProblemKey:
        """Without the output, which may not be known, and with options that may be anything."""
        options = {
            n: digests.digest(v) for n, v in problem.options.items() if not isinstance(v, float)
        }
        return super().profile(Problem(self.name, problem.names, problem.inputs, UNKNOWN, options))

    def allowed_error(self, problem: Problem, inputs: Sequence[Any], expected: np.ndarray) -> Any:
        eps, _ = coarsest(expected.dtype, *(operand.dtype for operand in problem.inputs))
        sizes = np.abs(expected).astype(np.float64)
        typical = sizes[np.isfinite(sizes) & (sizes > 0)]  # what cancellation is measured against
        # The first np.median imports numpy.ma, which takes longer than all the spot checks.
        middle = [(typical.size - 1) // 2, typical.size // 2]
        median = (np.partition(typical, middle)[middle] / 2).sum() if typical.size else eps
        return eps**_DIGITS_THAT_MUST_AGREE * (sizes + median)
