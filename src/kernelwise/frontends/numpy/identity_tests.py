"""Watches a traced function for the few things that can tell a stand-in from a number.

They are `type`, `id`, `is`, a look for NumPy's protocols, and catching the error of code that takes
only a true int. None of them calls the stand-in, so none leaves a guard. Comparing the graph with
an exact trace would not find them all: `type(n) is int and n > 100` is false at a small example.
"""

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

# These convert a stand-in, or raise, or never meet one.
_TRUSTED = sys.stdlib_module_names | {"kernelwise", "llvmlite", "numpy"}
_ROUTINE_EXCEPTIONS = (StopIteration, GeneratorExit, KeyError)


def _tests_identity(step: dis.Instruction, previous: dis.Instruction) -> bool:
    if step.opname == "IS_OP":
        constant = previous.opname == "LOAD_CONST" and not step.is_jump_target
        return not constant or type(previous.argval) is int
    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in ("type", "id"):
        return True
    name = step.argval if isinstance(step.argval, str) else ""
    return name in ("is_", "is_not") or name.startswith("__array")


@lru_cache(maxsize=1024)
def _suspect_lines(code: CodeType) -> set[int | None]:
    steps = dis.get_instructions(code)
    suspects = (b for a, b in pairwise(steps) if _tests_identity(b, a))
    return {step.positions and step.positions.lineno for step in suspects}


def can_watch() -> bool:
    """A debugger or a coverage tool may hold the thread's one trace function."""
    return sys.gettrace() is None


class Watcher:
    """Within its `with`, it notes what this thread does in code that is not trusted."""

    saw_test = False
    saw_exception = False

    def _on_event(self, frame: FrameType, event: str, detail: Any) -> Any:
        if event == "call" and str(frame.f_globals.get("__name__")).split(".")[0] in _TRUSTED:
            return None
        if event == "line":
            self.saw_test |= frame.f_lineno in _suspect_lines(frame.f_code)
        elif event == "exception":
            self.saw_exception |= not issubclass(detail[0], _ROUTINE_EXCEPTIONS)
        return self._on_event

    def __enter__(self) -> None:
        sys.settrace(self._on_event)

    def __exit__(self, *_: object) -> None:
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
        else:  # the function has started a debugger, and so was not watched to its end
            self.saw_test = True
