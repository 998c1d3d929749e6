"""Runs a check in a forked child, so that a crash or a hang is reported like any other fault.

It forks because a kernel is often a closure or a pointer, which cannot be sent to another process.
"""

import faulthandler
import os
import resource
import signal
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

TIMEOUT_SECONDS = 60.0  # for one case, which may include compiling

Announce = Callable[[str], None]
Check = Callable[[Announce], str | None]
"""A check announces each case before running it, and returns the first fault or None."""
Finding = tuple[str | None, str | None]
"""The last case that was announced, and the fault."""


def _run_in_child(check: Check, pipe: Connection) -> NoReturn:
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        pipe.send(("done", check(lambda case: pipe.send(("case", case)))))
    except BaseException:
        pipe.send(("done", f"the check could not go on:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)


def _describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"it ended the process, with status {code}"
    name = signal.Signals(-code).name
    hint = ", as from reading or writing outside its arrays" if name == "SIGSEGV" else ""
    return f"it crashed with {name}{hint}"


def run(check: Check) -> Finding:
    reader, writer = Pipe(duplex=False)
    # Python warns about forking with threads. Our pool survives a fork, and a hang would be
    # reported.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        _run_in_child(check, writer)
    writer.close()
    case, reaped = None, False
    try:
        while reader.poll(TIMEOUT_SECONDS):
            kind, text = reader.recv()
            if kind == "done":
                return case, text
            case = text
        return case, f"it did not return within {TIMEOUT_SECONDS:g} seconds"
    except EOFError:
        status, reaped = os.waitpid(pid, 0)[1], True
        return case, _describe_exit(status)
    finally:
        reader.close()
        if not reaped:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
