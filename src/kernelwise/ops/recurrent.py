"""lstm, gru and rnn: the time loop of a recurrent layer. They serve models, and are not public.

The input's projection does not depend on the step before, so it is left to an ordinary product.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from kernelwise.core.kernels.problem import Operand, Problem
from kernelwise.ops import cells, numpy_forms
from kernelwise.ops.cells import Cell, Stage, Terms
from kernelwise.ops.definition import ProblemKey, Sample, Work
from kernelwise.ops.internal import InternalOp

DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
"""Whether each of a layer's directions runs backwards."""

BAD_LENGTH = "sequence_lens must be from 0 to the number of steps"

_NUMPY_MATHS = SimpleNamespace(
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "where")},
    clamp=np.clip,
    relu=numpy_forms.relu,
    sigmoid=numpy_forms.sigmoid,
)
_OPERANDS = ("x", "weight", "lengths", "h", "c", "vectors")
_ERROR_MARGIN = 16  # over the effect of one random sample of rounding errors


class Recurrence(NamedTuple):
    stages: tuple[Stage, ...]
    cells: tuple[Cell, ...]  # for each direction
    backwards: tuple[bool, ...]
    weight: np.ndarray | None = None  # its values, if they never change

    @property
    def states(self) -> tuple[str, ...]:
        return self.stages[-1].writes


class Recurrent(InternalOp):
    """It gives every step's h as (steps, batch, directions, hidden), and then each final state.

    A row's steps past its length are zeros, and so are its final states if it has no step. As for
    gather's indices, a negative length is an error, and one too large stands for all the steps.
    """

    kind = "recurrent"
    sums_float_products = True
    same_bits = False

    def __init__(
        self, name: str, stages: tuple[Stage, ...], activations: tuple[str, ...], vectors: int
    ) -> None:
        self.name, self._stages, self.activations = name, stages, activations
        self.gates, self._vectors = stages[-1].gates.stop, vectors
        absent = {"c": "c" not in stages[-1].writes, "vectors": not vectors}
        self.operands = tuple(each for each in _OPERANDS if not absent.get(each))

    def _recurrence(self, options: Mapping[str, Any]) -> Recurrence:
        if (backwards := DIRECTIONS.get(options["direction"])) is None:
            raise ArgumentError(f"{self.name}: direction must be one of {[*DIRECTIONS]}")
        count, defaults = len(self.activations), [(name, 0, 0) for name in self.activations]
        given = tuple(options["activations"] or defaults * len(backwards))
        if len(given) != count * len(backwards) or {x[0] for x in given} - cells.ACTIVATIONS.keys():
            raise ArgumentError(f"{self.name}: each direction needs {count} known activations")
        settings = options["clip"], options.get("input_forget", False)
        each = tuple(Cell(given[at : at + count], *settings) for at in range(0, len(given), count))
        stages = cells.GRU_RESET_BEFORE if options.get("resets_first") else self._stages
        return Recurrence(stages, each, backwards)

    def describe(self, problem: Problem[Recurrence], out: Operand | None) -> None:
        detail = self._recurrence(problem.options)
        x, weight = problem.inputs[:2]
        if x.ndim != 4 or weight.ndim != 3:
            raise ShapeError(f"{self.name}: x ({x}) needs 4 axes, and weight ({weight}) needs 3")
        (steps, batch), directions, hidden = x.shape[:2], len(detail.backwards), weight.shape[2]
        state = (directions, batch, hidden)
        shapes = {
            "x": (steps, batch, directions, self.gates * hidden),
            "weight": (directions, self.gates * hidden, hidden),
            "lengths": (batch,),
            "vectors": (directions, self._vectors * hidden),
        }
        self.require_floats(x)
        for name, operand in zip(problem.names, problem.inputs, strict=True):
            if operand.shape != (shape := shapes.get(name, state)):
                raise ShapeError(f"{self.name}: {name} has shape {operand.shape}, not {shape}")
            if operand.dtype != (dtype := dtypes.int32 if name == "lengths" else x.dtype):
                raise DTypeError(f"{self.name}: {name} is {operand.dtype}, not {dtype}")
        if "vectors" in problem.names and problem.options.get("resets_first"):
            raise ArgumentError(f"{self.name}: with resets_first, every bias belongs in x")
        self.set_output(problem, out, Operand(x.dtype, (steps, batch, directions, hidden)))
        problem.later_outputs = tuple(Operand(x.dtype, state) for _ in detail.states)
        problem.detail = detail

    def _run(self, problem: Problem[Recurrence], inputs: Sequence[Any], noise: float = 0) -> Any:
        """The results in float64. Each sum and state is disturbed by `noise` times its terms."""
        detail, random = problem.detail, np.random.default_rng(0) if noise else None
        given = {n: np.asarray(x, np.float64) for n, x in zip(problem.names, inputs, strict=True)}
        steps, batch, _, hidden = problem.output.shape
        lengths = np.minimum(given.get("lengths", np.full(batch, steps)), steps).astype(np.intp)
        if (lengths < 0).any():
            raise BoundsError(f"{self.name}: {BAD_LENGTH}")
        y, *finals = (np.zeros(output.shape) for output in problem.outputs)

        def disturbed(value: np.ndarray, size: Callable[[], np.ndarray]) -> Any:
            return value + noise * size() * random.normal(size=value.shape) if random else value

        def by_gate(array: np.ndarray) -> list[np.ndarray]:
            return np.split(array, array.shape[-1] // hidden, axis=-1)

        def run_stage(stage: Stage, d: int, x: np.ndarray, values: dict[str, Any]) -> None:
            part = slice(stage.gates.start * hidden, stage.gates.stop * hidden)
            x, factor, weight = x[:, part], values[stage.factor], given["weight"][d, part].T
            sums = disturbed(factor @ weight, lambda: abs(factor) @ abs(weight) + abs(x))
            vectors = by_gate(given["vectors"][d]) if "vectors" in given else []
            terms = Terms(by_gate(x), by_gate(sums), vectors, values)
            results = stage.compute(_NUMPY_MATHS, detail.cells[d], terms)
            for name, result in zip(stage.writes, results, strict=True):
                values[name] = disturbed(result, result.__abs__)

        for name, final in zip(detail.states, finals, strict=True):
            final[:, lengths > 0] = given[name][:, lengths > 0] if name in given else 0
        for d, backwards in enumerate(detail.backwards if hidden else ()):
            for step in range(lengths.max(initial=0)):
                (rows,) = np.nonzero(step < lengths)
                times = lengths[rows] - 1 - step if backwards else step
                values = {n: x[d, rows] for n, x in zip(detail.states, finals, strict=True)}
                for stage in detail.stages:
                    run_stage(stage, d, given["x"][times, rows, d], values)
                y[times, rows, d] = values["h"]
                for name, final in zip(detail.states, finals, strict=True):
                    final[d, rows] = values[name]
        return y, *finals

    def reference(self, problem: Problem[Recurrence], inputs: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            return tuple(x.astype(problem.output.dtype) for x in self._run(problem, inputs))

    def allowed_error(
        self, problem: Problem[Recurrence], inputs: Sequence[Any], expected: np.ndarray
    ) -> Any:
        """A worst-case bound grows exponentially with the steps, so the growth is measured."""
        eps = float(np.finfo(problem.output.dtype).eps)
        with np.errstate(all="ignore"):
            pairs = zip(self._run(problem, inputs), self._run(problem, inputs, eps), strict=True)
            gaps = np.concatenate([abs(a - b).ravel() for a, b in pairs])
        gap = gaps.max(initial=eps, where=np.isfinite(gaps))
        return _ERROR_MARGIN * (gap + eps * np.abs(expected))

    def work(self, problem: Problem[Recurrence]) -> Work:
        x, weight = problem.inputs[:2]
        return super().work(problem)._replace(flops=2 * x.size * weight.shape[2])

    def profile(self, problem: Problem[Recurrence]) -> ProblemKey:
        pattern, extents = super().profile(problem)
        return ProblemKey((*pattern, problem.detail.weight is None), extents)

    def with_constants(
        self, problem: Problem[Recurrence], constant: Callable[[int], np.ndarray | None]
    ) -> Problem[Recurrence]:
        known = copy(problem)
        known.detail, known.derived = problem.detail._replace(weight=constant(1)), None
        return known

    def samples(self) -> Iterator[Sample]:
        for steps, batch, hidden, direction in _SAMPLES:
            directions, width = len(DIRECTIONS[direction]), self.gates * hidden
            shapes = {"x": (steps, batch, directions, width), "weight": (directions, width, hidden)}
            options: dict[str, Any] = {"direction": direction}
            if direction == "bidirectional":
                shapes |= dict.fromkeys(("h", "c"), (directions, batch, hidden))
                shapes["vectors"], options["clip"] = (directions, self._vectors * hidden), 3.0
            elif self.name == "gru":
                options["resets_first"] = True
            yield Sample(shapes, options)


_SAMPLES = [(0, 2, 3, "forward"), (3, 1, 3, "reverse"), (2, 7, 21, "bidirectional")]

RECURRENT_OPS = (
    Recurrent("rnn", cells.RNN, ("tanh",), vectors=0),
    Recurrent("gru", cells.GRU_RESET_AFTER, ("sigmoid", "tanh"), vectors=1),
    Recurrent("lstm", cells.LSTM, ("sigmoid", "tanh", "tanh"), vectors=3),
)
