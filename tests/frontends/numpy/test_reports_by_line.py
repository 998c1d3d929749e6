"""What `strict` and `explain` say about the lines of a function, with or without its source."""

import code
import traceback

import numpy as np
import pytest
from plain_calls import check, define, whole

import kernelwise as kw
from kernelwise.core.errors import TraceError

SMOOTH = """\
def f(u):
    for _ in range(len(u)):
        u[1:-1] = (u[:-2] + u[2:]) / 2
    {}
    return u * 2 + 1
"""


def test_the_error_of_strict_is_public():
    assert kw.TraceError is TraceError


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("u = np.fft.fft(u).real", "fft"),
        ("print(u)", "print"),
        ("u += np.random.default_rng(0).random()", "default_rng"),
        ("u.sort()", "sort"),
    ],
)
def test_strict_names_the_line_and_the_cause(statement, cause, has_source):
    function = kw.jit(define(SMOOTH.format(statement), has_source), strict=True)
    for _ in range(2):
        with pytest.raises(TraceError, match=rf"line 4\b.*{cause}"):
            function(u := whole(6))
        assert u.tolist() == whole(6).tolist()


def test_strict_names_the_line_in_a_function_that_is_called():
    inner = define("\n" * 6 + "def f(u):\n    return np.linalg.det(u)")
    with pytest.raises(TraceError, match=r"line 8\b.*det"):
        kw.jit(lambda u: inner(u + 1) * 2, strict=True)(np.eye(2))


@pytest.mark.parametrize("function", [np.sort, np.fft.fft])
def test_strict_refuses_a_library_function_that_it_is_given(function):
    with pytest.raises(TraceError):
        kw.jit(function, strict=True)(whole(4))


def test_a_traceback_shows_the_line_that_failed():
    function = define(SMOOTH.format("u[len(u)] = 1"))
    with pytest.raises(
        IndexError, match="index 6 is out of bounds for axis 0 with size 6"
    ) as error:
        kw.jit(function, strict=True)(whole(6))
    last = traceback.extract_tb(error.tb)[-1]
    assert (last.filename, last.lineno) == (function.__code__.co_filename, 4)


def test_explain_counts_the_loops_and_kernels():
    report = kw.explain(kw.jit(define(SMOOTH.format("pass"))), whole(6))
    (note,) = report.notes
    assert note.startswith("f, lines 2 to 5: compiled, with 1 loop and ")
    assert note in str(report)


def test_explain_lists_what_is_left_and_why():
    function = kw.jit(define(SMOOTH.format("u = np.sort(u)")))
    before = kw.explain(function, whole(6)).notes
    function(whole(6))
    after = kw.explain(function, whole(6)).notes
    for notes in before, after:
        assert "lines 2 to" in notes[0] and ": compiled" in notes[0]
        (left,) = [x for x in notes if "left to Python" in x]
        assert "line 4" in left and "sort" in left
    assert "5: compiled" in after[-1]


NEST = """\
def f(a, limit=3):
    n, m = a.shape
    count = 0
    for i in range(n):
        j = 0
        while j < m and not a[i, j] > limit:
            j += 1
            if 0 < a[i, j - 1] < 2 or i == j:
                continue
            a[i, j - 1], count = (count if j % 2 else -1), count + 1
        else:
            a[i] += sum([a[i, c] * 2 for c in range(2)])
    return count, (lambda x: x[::-1] + count)(a)
"""


def test_a_function_from_exec_is_compiled_without_source():
    check(define(NEST, has_source=False), (whole((5, 6)),), (whole((8, 7)), 1))


def test_a_function_from_a_prompt_is_compiled_and_may_be_redefined():
    console = code.InteractiveConsole({"np": np})
    for sign in "+", "-":
        for line in ["def f(u):", f"    for i in range(1, len(u)): u[i] {sign}= u[i - 1]", ""]:
            console.push(line)
        check(console.locals["f"], (whole(6),))


def test_a_file_that_was_edited_after_its_import_does_not_mislead(tmp_path):
    file, namespace = tmp_path / "edited.py", {}
    exec(compile(SMOOTH.format("u += 1"), str(file), "exec"), namespace)
    file.write_text(SMOOTH.format("u -= 1"))
    check(namespace["f"], (whole(6),))


def test_a_loop_that_is_written_again_counts_once():
    def f(a):
        total = 0  # It turns into a float, so the loops' bodies are written twice.
        for row in a:
            for i in range(len(row)):
                total += (row * i).sum()
        return total

    (note,) = kw.explain(kw.jit(f), whole((5, 6))).notes
    assert "with 2 loops and 2 operations" in note
