"""A function as a tree of parts. Each stretch of statements is compiled when it is first reached.

A stretch that cannot be compiled is split around the cause, which Python then runs. So every
statement runs exactly once, in its order, and a call of any function is possible.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from time import perf_counter_ns
from typing import Any

from kernelwise.core import settings
from kernelwise.core.errors import TraceError
from kernelwise.core.settings import Settings
from kernelwise.core.system.float_mode import in_standard_float_mode
from kernelwise.frontends.numpy import error_state
from kernelwise.frontends.numpy.loops import compiled
from kernelwise.frontends.numpy.loops.compiled import BREAK, CONTINUE, RETRY, Compiled, Context
from kernelwise.frontends.numpy.loops.inputs import History
from kernelwise.frontends.numpy.parts import pieces, splitting
from kernelwise.frontends.numpy.parts.pieces import Cells, Piece
from kernelwise.frontends.numpy.parts.race import Backoff, Race
from kernelwise.frontends.numpy.python import names
from kernelwise.frontends.numpy.python.names import NOTHING, Names
from kernelwise.frontends.numpy.python.outside import Unsupported

_MOST_ROUTINES = 12  # for one stretch
_IDLE_TRIPS = 8  # After so many that have gained nothing, a loop goes on in plain Python.
# Running in parts costs about so many nanoseconds for each routine, and for each piece.
_ROUTINE_NS, _PIECE_NS = 3000, 1200
_SURE_GAIN = 10**12  # A choice by the gains so far would let earlier calls change the bits.


class Savings:
    """Running totals in nanoseconds."""

    gain = 0  # NumPy's estimated time for what routines have done, less the cost of switching
    routine_time = 0  # what those routines took


class Tree:
    """What the parts of one function share."""

    context: Context
    body: list[ast.stmt]

    def __init__(self, name: str, is_strict: bool, savings: Savings) -> None:
        self.name, self.is_strict, self.savings, self._numbers = name, is_strict, savings, count()

    def new_name(self) -> str:
        name = f"_kernelwise_{next(self._numbers)}"
        self.context = self.context._replace(own=self.context.own | {name})
        return name

    def is_forced(self, current: Settings) -> bool:
        """Whether routines must serve, whatever their times."""
        return bool(current.frozen or current.kernel or self.is_strict)

    def wants_numpy(self, race: Race) -> bool:
        return race.wants_numpy() and not self.is_forced(settings.current())

    def piece(self, statements: Sequence[ast.stmt]) -> Piece:
        return pieces.piece(statements, self.context, self.name)

    def stretches(self, at_jumps: Names, *each: tuple[Sequence[ast.stmt], Names]) -> list[Part]:
        return [
            Stretch(self, statements, after, at_jumps) for statements, after in each if statements
        ]

    def left(self, part: Part, error: Unsupported) -> Part:
        part.reason = str(error)
        file, line = part.place = error.place or (self.context.file, part.statements[0].lineno)
        if self.is_strict:
            where = f"{os.path.basename(file)}, line {line}"
            raise TraceError(
                f"{self.name} ({where}) cannot be compiled whole: {error}"
            ) from error.__cause__
        return part


class Part:
    """`run` gives a signal, as a routine does, or a `Block` that is to run in its place."""

    def __init__(self, script: Tree, statements: Sequence[ast.stmt]) -> None:
        self.script, self.statements = script, statements
        self.reason: str | None = None  # why Python runs it
        self.place: tuple[str, int] | None = None  # of the cause
        self._piece: Piece | None = None

    def run_in_python(self, frame: Cells) -> Any:
        self._piece = self._piece or self.script.piece(self.statements)
        self.script.savings.gain -= _PIECE_NS
        return self._piece(frame)

    run = run_in_python

    def parts(self) -> Iterator[Part]:
        yield self


class Block:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.members = parts

    def run(self, frame: Cells) -> Any:
        """Each call of a library nests the rest one deeper, so this does not recurse."""
        waiting = [*reversed(self.members)]
        while waiting:
            if type(signal := waiting.pop().run(frame)) is Block:
                waiting += reversed(signal.members)
            elif signal is not None:
                return signal
        return None

    def parts(self) -> Iterator[Part]:
        waiting = [*reversed(self.members)]
        while waiting:
            part = waiting.pop()
            if isinstance(part, Stretch) and part.otherwise:
                waiting += reversed(part.otherwise.members)
                yield from [part] if part.routines else []
            else:
                yield from part.parts()


class Stretch(Part):
    def __init__(
        self, script: Tree, statements: Sequence[ast.stmt], after: Names, at_jumps: Names
    ) -> None:
        super().__init__(script, statements)
        self.after, self.at_jumps = after, at_jumps
        self.routines: list[Compiled] = []
        self.otherwise: Block | None = None  # for the values that no routine takes
        self._history, self.race = History(), Race()

    @in_standard_float_mode
    def prepare(self, frame: Cells) -> None:
        """Add a routine for these values, or else split the statements."""
        script, is_first = self.script, self.statements[0] is self.script.body[0]
        context = script.context._replace(is_at_start=is_first)
        try:
            if len(self.routines) >= _MOST_ROUTINES:
                raise Unsupported("the types or the constants of its values keep changing")
            target = compiled.target()
            live = self.after, self.at_jumps
            compiler = compiled.follow(
                self.statements, *live, context, frame, self._history, target
            )
        except Unsupported as error:
            self.otherwise = Block(self._split(error))
            return
        if compiler.k.loops or compiler.k.operations or script.is_strict:
            self.routines = [Compiled(compiler, self._history, target), *self.routines]
        else:
            self.otherwise = Block([Part(script, self.statements)])

    def _split(self, error: Unsupported) -> list[Part]:
        script, statements = self.script, self.statements
        found = (
            n for n, x in enumerate(statements) if error.node and splitting.contains(x, error.node)
        )
        if (at := next(found, None)) is None:
            return [script.left(Part(script, statements), error)]
        live, statement = names.live_sets(statements, self.after, self.at_jumps), statements[at]
        is_compound = isinstance(statement, ast.For | ast.While | ast.If | ast.With)
        if is_compound and at:  # It may compile once the lists that it appends to are real ones.
            return script.stretches(
                self.at_jumps, (statements[:at], live[at]), (statements[at:], self.after)
            )
        before, after = [*statements[:at]], [*statements[at + 1 :]]
        if is_compound:
            part = _CONTROLS[type(statement)](script, statement, live[at + 1], self.at_jumps)
        else:
            stable = script.context.own - script.context.captured
            ahead, statement, behind = splitting.split(
                statement, error.node, error.in_callee, script.new_name, stable
            )
            before, part, after = before + ahead, Part(script, [statement]), behind + after
        needed = names.live_sets([statement, *after], self.after, self.at_jumps)[0]
        first, rest = (
            script.stretches(self.at_jumps, x) for x in ((before, needed), (after, self.after))
        )
        return [*first, script.left(part, error), *rest]

    def run(self, frame: Cells, start: int = 0) -> Any:
        """With the `start` of its call, it is the whole function, and NumPy has had its chance."""
        if self.otherwise and not self.routines:
            return self.otherwise
        if not error_state.is_quiet():
            return self.run_in_python(frame)
        if not start and (start := perf_counter_ns()) and self.script.wants_numpy(self.race):
            signal = self.run_in_python(frame)
            self.race.numpy_took(perf_counter_ns() - start)
            return signal
        current = settings.current()
        for routine in self.routines:
            if outcome := routine.run(frame, current.threads):
                signal, estimate = outcome
                if signal is RETRY:
                    signal = self.run_in_python(frame)  # If it raises, the routine was right.
                    self.race.routine_failed()
                    return signal
                self.race.routine_took(took := perf_counter_ns() - start, estimate)
                gain = _SURE_GAIN if self.script.is_forced(current) else estimate - _ROUTINE_NS
                self.script.savings.gain += gain
                self.script.savings.routine_time += took
                return signal
        if self.otherwise:
            return self.otherwise
        self.prepare(frame)
        return self.run(frame, perf_counter_ns())


class _Control(Part):
    """A statement whose blocks have parts of their own."""

    blocks: list[Block]

    def parts(self) -> Iterator[Part]:
        yield self
        yield from (part for block in self.blocks for part in block.parts())

    def _block(self, statements: Sequence[ast.stmt], after: Names, at_jumps: Names) -> Block:
        return Block(self.script.stretches(at_jumps, (statements, after)))

    def _evaluation(self, node: ast.expr, live: Names) -> Callable[[Cells], Any]:
        name = self.script.new_name()
        self.blocks = [
            block := self._block([splitting.assignment(name, node)], live | {name}, NOTHING)
        ]
        return lambda frame: block.run(frame) or frame[name].cell_contents


class _If(_Control):
    def __init__(self, script: Tree, node: ast.If, after: Names, at_jumps: Names) -> None:
        super().__init__(script, [node])
        self._test = self._evaluation(node.test, after | at_jumps | names.effect(node).reads)
        self.blocks += [self._block(x, after, at_jumps) for x in (node.body, node.orelse)]

    def run(self, frame: Cells) -> Any:
        return self.blocks[1 if self._test(frame) else 2].run(frame)


class _Loop(_Control):
    def __init__(
        self, script: Tree, node: ast.For | ast.While, after: Names, at_jumps: Names
    ) -> None:
        super().__init__(script, [node])
        live, body = after | at_jumps | names.each_trip_reads(node), node.body
        self._is_for, self._backoff = isinstance(node, ast.For), Backoff()
        self._header = self._evaluation(node.iter if isinstance(node, ast.For) else node.test, live)
        self._rest: ast.stmt = node
        if isinstance(node, ast.For):
            self._iterator = script.new_name()
            self._item = getattr(node.target, "id", None) or script.new_name()
            self._rest = ast.copy_location(
                ast.For(node.target, ast.Name(self._iterator, ast.Load()), body, node.orelse), node
            )
            if not isinstance(node.target, ast.Name):
                unpacking = ast.Assign([node.target], ast.Name(self._item, ast.Load()))
                body = [ast.fix_missing_locations(ast.copy_location(unpacking, node)), *body]
        self.blocks += [self._block(body, live, live), self._block(node.orelse, after, at_jumps)]
        self._finish = Part(script, [ast.fix_missing_locations(self._rest)])

    def _trips(self, frame: Cells) -> Iterator[None]:
        if not self._is_for:
            while self._header(frame):
                yield
            return
        frame[self._iterator].cell_contents = iterator = iter(self._header(frame))
        for frame[self._item].cell_contents in iterator:
            yield

    def run(self, frame: Cells) -> Any:
        if self._backoff.is_waiting():
            return self.run_in_python(frame)
        savings, idle, first = self.script.savings, 0, self.script.savings.gain
        try:
            for _ in self._trips(frame):
                before, signal = savings.gain, self.blocks[1].run(frame)
                if signal is not None and signal != CONTINUE:
                    return None if signal == BREAK else signal
                if (idle := (idle + 1) * (savings.gain <= before)) > _IDLE_TRIPS:
                    return self._finish.run(frame)
            return self.blocks[2].run(frame)
        finally:
            self._backoff.note(savings.gain <= first)


class _With(_Control):
    """Any other context than `np.errstate` may catch an error, and then go on to read variables."""

    def __init__(self, script: Tree, node: ast.With, after: Names, at_jumps: Names) -> None:
        super().__init__(script, [node])
        self.blocks, (item, *others) = [], node.items
        if (
            not others
            and not item.optional_vars
            and getattr(getattr(item.context_expr, "func", None), "attr", "") == "errstate"
        ):
            self._context = script.piece([ast.copy_location(ast.Return(item.context_expr), node)])
            self.blocks = [self._block(node.body, after, at_jumps)]

    def run(self, frame: Cells) -> Any:
        if not self.blocks:
            return self.run_in_python(frame)
        with self._context(frame)[0]:
            return self.blocks[0].run(frame)


_CONTROLS: dict[type, Any] = {ast.If: _If, ast.For: _Loop, ast.While: _Loop, ast.With: _With}
