"""The builder of a routine's code. `runtime/routine.py` describes what that code may call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from kernelwise.backends.cpu.nest.emit import ByRows, Nest
from kernelwise.codegen.language.builder import KernelBuilder
from kernelwise.codegen.language.values import Index, Pointer, Value
from kernelwise.codegen.llvm.marks import WHOLE_PIPELINE
from kernelwise.codegen.targets import InstructionSet
from kernelwise.core.arrays.dtypes import int64
from kernelwise.runtime import routine
from kernelwise.runtime.routine import HandOver

T = TypeVar("T")

_PAUSE_NS = 10_000_000  # of NumPy's estimated time, and so far less of the routine's
_WORDS = 1024


class Scope(dict[Hashable, Any]):
    """The values that were computed in one branch or loop body, and are usable only there."""

    is_open = True


class Failure(NamedTuple):
    """An exit that raises. Without an `error`, Python must run the statements again."""

    error: type[BaseException] | None
    message: str = ""  # with a pair of braces for each number that is handed over
    undoes: bool = False  # whether an input may have been changed by then
    place: tuple[str, int] = ("", 1)  # the file and the line of the statement


class Walk(NamedTuple):
    """A nest's use of an array, or the use of one element."""

    origin: Any
    strides: tuple[Any, ...]  # those that are not 0
    elements: int  # a guess, for all trips of the loops around it


class RoutineBuilder(KernelBuilder):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.serials, self.scopes = count(), [Scope()]
        self.nests: list[tuple[Nest | ByRows, bool]] = []  # each with whether it is likely to run
        self.hand_overs: list[tuple[HandOver, Any]] = []  # each with what its values mean
        self.written: list[int] = []  # the roots of the arrays that may have been written
        self.observed: list[int] = []  # and of those whose order in memory has mattered
        self.handed_over: list[int] = []  # and of those that Python has got
        self.walks: list[Walk] = []
        self.trips = 1  # a guess at how often the code at hand runs
        self.arrays = WeakValueDictionary[int, Any]()
        self.writes = 0  # It grows wherever what was derived from an array may have become stale.
        self.roots = self.loops = self.operations = self.loop_depth = 0
        self.in_use: Callable[[bool], list[Any]] = lambda _: []  # see `Compiler.variables`
        self.later: list[Any] = []  # values that the operation at hand will need after this nest
        self.any_of: Callable[[Any], Value]  # whether any element of an array is true
        self._prologue: list[Any] = []
        self._unlikely, self.place = False, ("", 1)
        with self.prologue():
            self._words = self.on_stack(int64, _WORDS)
            self._run = self.array(0, int64)
            self._spent, self._budget = self.variable(0), self.variable(_PAUSE_NS)

    def instruction(self, text: str) -> str:
        """Names, unlike numbers, allow code to be written out of order."""
        name = f"%t{next(self._unnamed)}"
        self._lines.append(f"{name} = {text}")
        return name

    # Where code goes

    @contextmanager
    def writing(self, lines: list[Any]) -> Iterator[None]:
        """Write to a `hole`. Nothing that was computed elsewhere is assumed to be at hand."""
        before = self._lines, self.scopes
        self._lines, self.scopes = lines, [Scope()]
        try:
            yield
        finally:
            self._lines, self.scopes = before

    def prologue(self) -> Any:
        return self.writing(self._prologue)

    def hole(self) -> list[Any]:
        """A place for code that is written later."""
        lines: Any = []
        self._lines.append(lines)
        return lines  # type: ignore[no-any-return]

    def label(self) -> str:
        return self._labels(1)[0]

    def begin_block(self, label: str) -> None:
        self.statement(f"{label}:")

    def jump(self, label: str) -> None:
        self.statement(f"br label %{label}")

    def branch(self, condition: Value, rarely: bool = False) -> str:
        """Go on where the condition holds, and give the label of the other way."""
        yes, no = self._labels(2)
        self._branch(condition.typed, yes, no, rarely=rarely)
        return no

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append(own := Scope())
        try:
            yield
        finally:
            self.scopes.pop()
            own.is_open = False
            self.writes += 1

    @contextmanager
    def only_if(self, condition: Value, rarely: bool = False) -> Iterator[None]:
        before, self._unlikely = self._unlikely, self._unlikely or rarely
        try:
            with self.when(condition, rarely), self.scope():
                yield
        finally:
            self._unlikely = before

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        for scope in self.scopes:
            if key in scope:
                return scope[key]  # type: ignore[no-any-return]
        self.scopes[-1][key] = made = make()
        return made

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is written from now on."""
        lists: list[list[Any]] = [self._lines, self.nests, self.hand_overs, self.walks]
        lists += self.written, self.observed, self.handed_over
        lengths, memory = [*map(len, lists)], dict(self.scopes[-1])
        counts, serial = (self.roots, self.loops, self.operations), next(self.serials)

        def restore() -> None:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            self.scopes[-1].clear()
            self.scopes[-1].update(memory)
            self.roots, self.loops, self.operations = counts
            for number, array in [*self.arrays.items()]:
                if number > serial and array.read is None:
                    del self.arrays[number]

        return restore

    def module(self) -> str:
        def flat(lines: list[Any]) -> Iterator[str]:
            for line in lines:
                yield from [line] if isinstance(line, str) else flat(line)

        self._lines = [*flat([self._prologue, self._lines]), f"{self.label()}:"]
        return f"{WHOLE_PIPELINE}\n{super().module()}"

    # Services and exits

    def words(self, values: Sequence[Index], first: int = 0) -> Pointer:
        """The values in memory, until the next call. One that is wider takes the next word too."""
        assert first + len(values) < _WORDS, "it has too many arrays"
        for at, value in enumerate(values, first):
            if value is not None:
                own = self.index(value)
                (self._words + at).view(own.dtype).store(0, own)
        return self._words + first

    def service(self, number: int, *arguments: Index | Pointer) -> Value:
        texts = (
            f"ptr {x.text}" if isinstance(x, Pointer) else self.index(x).typed for x in arguments
        )
        given = ", ".join([f"ptr {self._run.text}", *texts])
        return self.emit(int64, 1, f"call i64 {self.array(number, int64).text}({given})")

    def return_if(self, condition: Value) -> None:
        otherwise = self.branch(condition, rarely=True)
        self.statement("ret void")
        self.begin_block(otherwise)

    def checked_service(self, number: int, *arguments: Index | Pointer) -> Value:
        self.return_if((result := self.service(number, *arguments)) == 0)
        return result

    def launch(self, nest: Nest | ByRows, words: Sequence[Index], units: Index, ns: Index) -> None:
        self.nests.append((nest, not self._unlikely))
        self.checked_service(routine.LAUNCH, len(self.nests) - 1, self.words(words), units, ns)

    def hand_over(self, what: HandOver, words: Sequence[Index], meaning: Any = None) -> None:
        """Without a receiver, this ends the routine."""
        self.hand_overs.append((what, meaning))
        call = self.checked_service if what.receiver else self.service
        call(routine.HAND_OVER, len(self.hand_overs) - 1, self.words(words))
        if not what.receiver:
            self.statement("ret void")

    def fail(self, failure: Failure, *numbers: Index) -> None:
        words: list[Any] = [word for n in numbers for word in (routine.PYTHON_NUMBER, n, None)]
        self.hand_over(
            HandOver(((int64, -1),) * len(numbers), None), words, failure._replace(place=self.place)
        )

    def fail_if(self, condition: Value | bool, failure: Failure, *numbers: Index) -> None:
        if condition is not False:
            otherwise = self.branch(self.as_condition(condition), rarely=True)
            self.fail(failure, *numbers)
            self.begin_block(otherwise)

    def as_condition(self, condition: Value | bool) -> Value:
        return self.index(1) == int(condition) if isinstance(condition, bool) else condition

    def retry_if(self, condition: Value | bool) -> None:
        """For what only Python can go on with, such as an int beyond 64 bits."""
        self.fail_if(condition, self.retry())

    def retry(self) -> Failure:
        """Inputs have negative roots."""
        return Failure(None, "", bool(self.loop_depth or min(self.written, default=0) < 0))

    # NumPy's estimated time decides whether it is worth a try, and paces the pauses.

    def spend(self, ns: Index) -> None:
        self._budget.value -= ns

    def spent(self) -> Value:
        return self._spent.value + _PAUSE_NS - self._budget.value

    def pause_if_due(self) -> None:
        with self.when(self._budget.value < 0, rarely=True):
            self._spent.value, self._budget.value = self.spent(), _PAUSE_NS
            self.checked_service(routine.PAUSE)
