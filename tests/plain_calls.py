"""Compares a call of a jit function with the same call of the plain function."""

import copy
import dataclasses
import linecache
import math
import textwrap
import warnings
from contextlib import contextmanager
from itertools import count
from unittest import mock

import numpy as np

import kernelwise as kw
from kernelwise.frontends.numpy.parts.tree import Part

_files = count()


def define(source, has_source=True, **names):
    """The function `f` that the text defines. Without source, it is as if typed at a prompt."""
    source, file = textwrap.dedent(source), f"<program {next(_files)}>"
    if has_source:
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"np": np, "math": math, "__name__": "program", **names}
    exec(compile(source, file, "exec"), namespace)
    return namespace["f"]


def whole(shape, dtype="f8", seed=0):
    """Whole numbers from -4 to 4, so that sums and products are exact in any order."""
    draw, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    values = draw.integers(0 if kind in "bu" else -4, 2 if kind == "b" else 5, shape)
    imaginary = 1j * draw.integers(-4, 5, shape) if kind == "c" else 0
    return np.array(values + imaginary, dtype)


def leaves(value, path):
    """Pairs of a path and a value, for the value itself and for all that it contains."""
    yield path, value
    if dataclasses.is_dataclass(value):
        items = vars(value).items()
    elif isinstance(value, dict):
        items = value.items()
    else:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
    for key, item in items:
        yield from leaves(item, f"{path}[{key!r}]")


def _assert_equal(path, value, expected, ulps):
    assert type(value) is type(expected), f"{path} is a {type(value)}, not a {type(expected)}"
    if isinstance(expected, np.ndarray | np.generic | float | complex):
        value, expected = np.asarray(value), np.asarray(expected)
        form, wanted = ((x.dtype, x.shape, x.flags.writeable) for x in (value, expected))
        assert form == wanted, f"{path} has dtype, shape and writeability {form}, not {wanted}"
        is_right = (value == expected) | ((value != value) & (expected != expected))
        if ulps and expected.dtype.kind in "fc":
            with np.errstate(all="ignore"):
                is_right |= abs(value - expected) <= ulps * np.spacing(abs(expected))
        assert is_right.all(), f"{path} is\n{value!r}\nand not\n{expected!r}"
    elif isinstance(expected, int | str | np.dtype):
        assert value == expected, f"{path} is {value!r}, not {expected!r}"


def _aliases(found):
    """Which of the arrays are one object, and which share memory."""
    arrays = [(path, x) for path, x in found.items() if isinstance(x, np.ndarray)]
    return {
        (first, relation, second)
        for n, (first, x) in enumerate(arrays)
        for second, y in arrays[:n]
        for relation, holds in (("is", x is y), ("overlaps", np.shares_memory(x, y)))
        if holds
    }


def is_graph(jitted):
    return hasattr(jitted, "plain_function") and "_scripts" not in vars(jitted)


def _outcome(function, args):
    """The exception, and all that the caller can reach afterwards. That includes views' bases."""
    arrays = [(path, x) for path, x in leaves(args, "argument") if isinstance(x, np.ndarray)]
    found, error = {f"{path}.base": x.base for path, x in arrays if x.base is not None}, None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            found.update(leaves(function(*args), "result"))
    except kw.TraceError:
        raise
    except Exception as raised:
        error = raised
    return error, found | dict(leaves(args, "argument"))


def compare_calls(jitted, plain, make_arguments, ulps=0):
    """Checks results, exceptions, effects and aliases. It returns the plain function's error."""
    expected_error, expected = _outcome(plain, make_arguments())
    error, found = _outcome(jitted, make_arguments())
    if not isinstance(error, type(expected_error)):
        raise AssertionError(f"it raised {error!r}, not {expected_error!r}") from error
    assert [*found] == [*expected], f"it has the parts {[*found]}, not {[*expected]}"
    for path, value in found.items():
        _assert_equal(path, value, expected[path], ulps)
    actual, wanted = _aliases(found), _aliases(expected)
    # Equal views may be one object, and a graph's results are new arrays.
    extra = {pair for pair in actual if pair not in wanted and pair[1] == "overlaps"}
    missing = set() if is_graph(jitted) else wanted - actual
    assert not extra | missing, f"it has the aliases {sorted(extra)} and lacks {sorted(missing)}"
    return expected_error


@contextmanager
def lines_run_in_python():
    """Even under `strict`, a routine that meets unusual values has Python run its statements."""
    lines, run = [], Part.run_in_python

    def watched(part, frame):
        lines.append(part.statements[0].lineno)
        return run(part, frame)

    with mock.patch.object(Part, "run_in_python", watched):
        yield lines


def check(function, *calls, strict=True, ulps=0, raises=None):
    """Each call is a tuple of arguments, which are copied, or a function that makes one."""
    jitted = kw.jit(function, strict=strict)
    for call in calls:
        make = call if callable(call) else lambda call=call: copy.deepcopy(call)
        with lines_run_in_python() as lines:
            error = compare_calls(jitted, function, make, ulps)
        assert isinstance(error, raises or type(None)), f"the plain function raised {error!r}"
        assert raises or not (strict and lines), f"Python ran the statements from line {lines[0]}"
    return jitted
