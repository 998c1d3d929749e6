"""Compiles statements to a routine: their branches and loops, and the ways in which they end."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kernelwise.codegen.language.values import Value
from kernelwise.frontends.numpy.loops import columns, fusion, integers, sequences
from kernelwise.frontends.numpy.loops.builder import Failure, Scope
from kernelwise.frontends.numpy.loops.generators import reducing_loop
from kernelwise.frontends.numpy.loops.integers import Int
from kernelwise.frontends.numpy.loops.joins import Merge, Unreachable, branches
from kernelwise.frontends.numpy.loops.operations import Operations
from kernelwise.frontends.numpy.loops.sequences import Indexed
from kernelwise.frontends.numpy.loops.values import Array, leaves
from kernelwise.frontends.numpy.python import names
from kernelwise.frontends.numpy.python.interpreter import Join
from kernelwise.frontends.numpy.python.names import NOTHING, Names
from kernelwise.frontends.numpy.python.outside import Unsupported

_ALWAYS_UNROLLED, _MOST_UNROLLED = 3, 64
_NODE_NS = 20  # what Python takes for a node of the tree, with NumPy's scalars
_SHORT_BODY = 100  # nodes; an innermost loop that has no more does not pause
_WHILE_TRIPS = 8  # a guess
_CONSUMERS = ("sum", "min", "max", "any", "all")


class _PathJoin(Join):
    """It merges the variables that the current statement assigns, or else a call's result."""

    def __init__(self, compiler: Compiler, changed: Names | None) -> None:
        self._compiler, self._frame = compiler, compiler.frame
        k, self.merge = compiler.k, Merge(compiler.k)
        self._scope, self._own, self._changed = k.scopes[-1], compiler.own, changed
        self._names = sorted((changed or NOTHING) & {*(self._frame.live or ())})
        self._others = {
            n: x
            for n, x in self._frame.variables.items()
            if changed is not None and n not in changed
        }

    def arrive(self, value: Any = None) -> None:
        compiler, k = self._compiler, self._compiler.k
        if k.scopes[-1] is self._scope and not self.merge.edges:
            return super().arrive(value)
        values = [value] if self._changed is None else [*map(self._frame.get, self._names)]
        if not self.merge.edges:  # What is computed from here on does not exist on this path.
            self._memory, self._serial = dict(self._scope), next(k.serials)
        self.merge.arrive(values)
        compiler.pending.add(self)
        compiler.own = {}
        return None

    def close(self) -> bool:
        compiler, k = self._compiler, self._compiler.k
        compiler.pending.discard(self)
        if not self.merge.edges:
            return self.reached
        self._scope.clear()
        self._scope.update(self._memory)
        (gone := Scope()).is_open = False
        for serial, array in [*k.arrays.items()]:
            array.scope = (
                gone if serial > self._serial and array.scope is self._scope else array.scope
            )
        values = self.merge.close() or []
        compiler.own = {} if any(x.merge.edges for x in compiler.pending) else self._own
        if self._changed is None:
            self.value = values[0]
        else:
            self._frame.variables = self._others | dict(zip(self._names, values, strict=True))
        return True


class Compiler(Operations):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.pending: set[_PathJoin] = set()
        self.k.in_use = self.variables

    def variables(self, for_sure: bool) -> list[Any]:
        """The values that are likely to be used later, or with `for_sure` all that may be."""
        found, frame = list[Any](), self.frame
        while frame:
            kept: Any = frame.variables
            is_done = self.is_last_act and frame is self.frame
            if frame.live is not None and frame.statement and (is_done or not for_sure):
                again = (
                    n for n, uses in Counter(names.mentioned(frame.statement)).items() if uses > 1
                )
                kept = {*frame.live} - names.effect(frame.statement).sets
                kept |= set() if is_done else {*again}
            found += [x for name, x in frame.variables.items() if name in kept]
            frame = frame.caller
        return found

    def new_join(self, of_variables: bool) -> Join:
        return _PathJoin(self, names.assigned(self.frame.statement) if of_variables else None)

    def result_of(self, join: Join) -> Any:
        if not join.close():
            raise Unreachable
        return join.value

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        frame = self.frame
        before = frame.live, frame.statement
        after = frozenset(frame.live or ()) | frame.captured
        sets = names.live_sets(statements, after, frame.at_jumps)
        try:
            for statement, live in zip(statements, sets[1:], strict=True):
                frame.live, frame.statement = live | frame.captured, statement
                if not self.visit(statement):
                    return False
                for name in frame.variables.keys() - frame.live:
                    del frame.variables[name]
        except Unreachable:
            return False
        finally:
            frame.live, frame.statement = before
        return True

    @contextmanager
    def _live(self, more: Names, at_jumps: bool = False) -> Iterator[None]:
        frame = self.frame
        before = frame.live, frame.at_jumps
        frame.live = frozenset(frame.live or ()) | more
        frame.at_jumps = frame.live if at_jumps else frame.at_jumps
        try:
            yield
        finally:
            frame.live, frame.at_jumps = before

    @contextmanager
    def _on_some_paths(self) -> Iterator[None]:
        """No container from before may be changed within."""
        fusion.settle(self.k)
        own, self.own = self.own, {}
        try:
            yield
        finally:
            self.own = {} if any(x.merge.edges for x in self.pending) else own

    # Branches

    def test(self, node: ast.expr) -> Any:
        """Only the truth of each part matters, so parts of different types need no merging."""
        if isinstance(node, ast.BoolOp):
            return self.short_circuit(node, self.test)
        return super().test(node)

    def choose(
        self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        if isinstance(condition, bool):
            return super().choose(condition, if_true, if_false)
        with self._on_some_paths():
            before = dict(self.frame.variables)
            result = branches(self.k, [(condition.value, if_true), (None, if_false)])
        if any(before.get(name) is not x for name, x in self.frame.variables.items()):
            raise Unsupported("it assigns within a conditional expression")
        return result

    def visit_If(self, node: ast.If) -> bool:
        with self._live(names.effect(node).reads):
            condition = self.test(node.test)
        if isinstance(condition, bool):
            return self.block(node.body if condition else node.orelse)
        k, frame, after = self.k, self.frame, self.new_join(True)
        with self._on_some_paths():
            before, otherwise = frame.variables, k.branch(condition.value)
            for body in node.body, node.orelse:
                frame.variables, self.own = dict(before), {}
                with k.scope():
                    if self.block(body):
                        after.arrive()
                if body is node.body:
                    k.begin_block(otherwise)
            del before
            return after.close()

    def _failure(self, error: ast.expr | None, message: ast.expr | None) -> Failure:
        """Python makes any error whose message is not a constant, by running the statements."""
        kind = self.visit(error) if error else AssertionError
        is_plain = isinstance(kind, type) and kind.__module__ == "builtins"
        if is_plain and isinstance(message, ast.Constant) and isinstance(message.value, str):
            return Failure(kind, message.value.replace("{", "{{").replace("}", "}}"))
        return Failure(kind) if is_plain and message is None else self.k.retry()

    def visit_Raise(self, node: ast.Raise) -> bool:
        call = node.exc
        is_simple = isinstance(call, ast.Call) and len(call.args) == 1 and not call.keywords
        if is_simple and not node.cause and isinstance(call.func, ast.Name):  # type: ignore[union-attr]
            self.k.fail(self._failure(call.func, call.args[0]))  # type: ignore[union-attr]
        else:
            self.k.fail(self.k.retry())
        return False

    def visit_Assert(self, node: ast.Assert) -> bool:
        if __debug__:
            holds = self.test(node.test)
            fails = not holds if isinstance(holds, bool) else ~holds.value
            self.k.fail_if(fails, self._failure(None, node.msg))
        return True

    # Loops

    def _checkpoint(self) -> Callable[[], None]:
        frame, restore_code = self.frame, self.k.checkpoint()
        variables = dict(frame.variables)
        edges = frame.returned.merge.edges if isinstance(frame.returned, _PathJoin) else []
        count, pending, own = len(edges), set(self.pending), self.own

        def restore() -> None:
            restore_code()
            del edges[count:]
            frame.variables, self.pending, self.own = dict(variables), set(pending), own

        return restore

    def _trip(
        self, node: ast.For | ast.While, sequence: Indexed | None, at: Value, after: Join
    ) -> bool:
        """Emit the body, and say whether any path goes round again."""
        if isinstance(node, ast.For) and sequence:
            most = min(integers.bounds(n)[1] for n in sequence.limits)
            guess = integers.typical(sequence.limits[0]) // 2
            highs = [(n - 1,) for n in sequence.limits]
            item = sequence.item(integers.atom(at, 0, max(0, most - 1), guess, (), highs))
            self.assign(node.target, item)
        self.trip(node.body, after, again := self.new_join(True))
        return again.close()

    def _pass(
        self,
        node: ast.For | ast.While,
        sequence: Indexed | None,
        head: Merge,
        carried: list[str],
        counter: Any,
        after: Join,
    ) -> None:
        """Emit the loop, for the values that its head has room for so far."""
        k, frame, steps, nests = self.k, self.frame, self._steps, len(self.k.nests)
        frame.variables |= zip(carried, head.begin(), strict=True)
        at, loops = counter.value, k.loops
        if sequence:
            goes_on = integers.both(*(at < integers.emit(k, n) for n in sequence.limits))
        else:
            goes_on = self.test(node.test)  # type: ignore[union-attr]
            goes_on = goes_on if isinstance(goes_on, bool) else goes_on.value
            fusion.settle(k)
        at_head, otherwise = frame.variables, k.branch(k.as_condition(goes_on))
        frame.variables, self.own = dict(at_head), {}
        with k.scope():
            try:
                goes_round = self._trip(node, sequence, at, after)
            except Unreachable:
                goes_round = False
            if goes_round:
                values, nodes = [*map(frame.get, carried)], self._steps - steps
                for array in leaves(values):
                    if isinstance(array, Array):
                        fusion.give_memory(k, array)
                k.spend(2 if frame.is_ours else _NODE_NS * nodes)
                is_innermost = (loops, nests) == (k.loops, len(k.nests)) and nodes < _SHORT_BODY
                is_bounded = (
                    sequence and min(integers.bounds(n)[1] for n in sequence.limits) <= 2**32
                )
                if not (is_innermost and is_bounded):
                    k.pause_if_due()
                counter.value = at + 1
                head.arrive(values)
        k.begin_block(otherwise)
        frame.variables, self.own = at_head, {}
        if goes_on is True:
            k.statement("unreachable")
        elif self.block(node.orelse):
            after.arrive()

    def _plain_loop(
        self, node: ast.For | ast.While, sequence: Indexed | None, live_after: Any
    ) -> bool:
        """It is emitted again until its head has room for every value that goes round."""
        k, frame = self.k, self.frame
        carried = sorted(names.assigned(node) & {*(frame.live or ())})
        with self._on_some_paths():
            counter, head = k.variable(0), Merge(k, in_loop=True)
            head.arrive([*map(frame.get, carried)])
            head.make_room()
            for slot in head.slots:
                slot.loosen_numbers()
            restore = self._checkpoint()
            trips, k.loop_depth = k.trips, k.loop_depth + 1
            k.trips *= max(1, integers.typical(sequence.limits[0])) if sequence else _WHILE_TRIPS
            try:
                while True:
                    live, frame.live = frame.live, live_after
                    after, frame.live = self.new_join(True), live
                    with k.scope():
                        self._pass(node, sequence, head, carried, counter, after)
                    if not head.make_room():
                        break
                    del head.edges[1:]
                    restore()
            finally:
                k.trips, k.loop_depth = trips, k.loop_depth - 1
            head.finish()
            k.loops += 1
            del head, restore
            return after.close()

    def _loop(self, node: ast.For | ast.While, sequence: Indexed | None, live_after: Any) -> bool:
        k, returns = self.k, any(isinstance(x, ast.Return) for x in names.in_scope([node]))
        if k.loop_depth or returns or names.effect(node).jumps:
            return self._plain_loop(node, sequence, live_after)
        fusion.settle(k)
        restore, choose = self._checkpoint(), columns.watch(k)
        goes_on = self._plain_loop(node, sequence, live_after)
        if goes_on and (matrices := choose()):
            restore()
            with columns.transposed(k, matrices):
                self._plain_loop(node, sequence, live_after)
        return goes_on

    def visit_While(self, node: ast.While) -> bool:
        live_after = self.frame.live
        with self._live(names.each_trip_reads(node), at_jumps=True):
            return self._loop(node, None, live_after)

    def visit_For(self, node: ast.For) -> bool:
        live_after = self.frame.live
        with self._live(names.each_trip_reads(node), at_jumps=True):
            iterable = self.visit(node.iter)
            sequence = sequences.indexed(self.k, iterable)
            is_short = isinstance(iterable, range) and len(iterable) <= _ALWAYS_UNROLLED
            if sequence is None or (
                is_short
                and not self.k.loop_depth > 1
                and not any(isinstance(x, ast.For | ast.While) for x in names.in_scope(node.body))
            ):
                return self.unroll(node, self.items(iterable))
            if any(isinstance(n, Int) or n > _MOST_UNROLLED for n in sequence.limits[:1]):
                return self._loop(node, sequence, live_after)
            # A short loop's body may need to know its variable, as an axis or in a list's index.
            fusion.settle(self.k)
            restore = self._checkpoint()
            try:
                return self._loop(node, sequence, live_after)
            except Unsupported:
                restore()
            return self.unroll(node, self.items(sequence))

    def items(self, iterable: Any) -> Iterator[Any]:
        """For a loop that is unrolled."""
        if isinstance(iterable, Iterator) and id(iterable) not in self.own:
            raise Unsupported("it uses an iterator that was made outside a branch or a loop")
        own = None if isinstance(iterable, range) else sequences.indexed(self.k, iterable)
        found = map(own.item, range(own.length(self.k))) if own else super().items(iterable)
        for number, item in enumerate(found):
            if number > 4 * _MOST_UNROLLED:
                raise Unsupported("it goes over a long list")
            yield item

    def unpack(self, value: Any, count: int | None) -> list[Any]:
        if not isinstance(value, Array) or count is None:
            return super().unpack(value, count)
        own = sequences.indexed(self.k, value)
        assert own
        self.k.retry_if(integers.differs(self.k, value.shape[0], count))
        return [*map(own.item, range(count))]

    def visit_Call(self, node: ast.Call) -> Any:
        """`sum(x[i] for i in range(n))` and the like become loops."""
        only = node.args[0] if len(node.args) == 1 and not node.keywords else None
        is_consumed = isinstance(node.func, ast.Name) and node.func.id in _CONSUMERS
        if not (is_consumed and isinstance(only, ast.GeneratorExp | ast.ListComp)):
            return super().visit_Call(node)
        function = self.visit(node.func)
        if getattr(function, "__module__", None) != "builtins":
            return super().visit_Call(node)
        own = reducing_loop(node)
        return self.enter(self.frame.nested(names.own_names(own)), own, [], {}, (), {})
