"""The two promises to each release's users: their programs run, and their files open whole."""

import ast
import json
import re
import shutil

import pytest
from compatibility.record_release import RELEASES, calls
from compatibility.test_public_names import public
from tuning.kit import expects_a_failure

import kernelwise as kw
from kernelwise.core.arrays import devices
from kernelwise.graph.layout.planner import Planner
from kernelwise.tuning.measure import machine_limits
from kernelwise.tuning.select.candidate_table import CandidateTable
from kernelwise.tuning.store import record_files

each_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda p: p.name)


def parameters(text):
    """Each parameter's position, whether it may be named, and default; then the starred ones."""
    args = ast.parse(f"def f({re.sub('<(.*?)>', lambda m: repr(m[1]), text)}): ...").body[0].args
    ordered = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults + args.kw_defaults
    return {
        arg.arg: (
            ordered.index(arg) if arg in ordered else None,
            arg not in args.posonlyargs,
            default and ast.unparse(default),
        )
        for arg, default in zip([*ordered, *args.kwonlyargs], defaults, strict=True)
    }, (bool(args.vararg), bool(args.kwarg))


def takes_the_same_calls(old, new):
    (before, starred), (after, now_starred) = parameters(old), parameters(new)

    def is_kept(name, position, named, default):
        now = after.get(name)
        return now and position in (None, now[0]) and now[1] >= named and default in (None, now[2])

    optional = all(default for name, (*_, default) in after.items() if name not in before)
    stars = all(now >= was for was, now in zip(starred, now_starred, strict=True))
    return optional and stars and all(is_kept(name, *was) for name, was in before.items())


def is_kept(old, new):
    """Whether the new line of public.txt keeps the old line's promise. It may add to it."""
    if old.startswith("$"):
        (words, flags), (new_words, new_flags) = (
            (re.sub(r" -\S+", "", line), set(re.findall(r" (-\S+)", line))) for line in (old, new)
        )
        kept = all({flag, f"{flag}?"} & new_flags for flag in flags)
        return words == new_words and kept and all(f[-1] == "?" for f in new_flags - flags)
    for pattern, compare in [
        (r"([\w.]+)\((.*)\)", takes_the_same_calls),
        (r"([\w.]+)(?::| is a) (.*)", lambda a, b: set(a.split(", ")) <= set(b.split(", "))),
    ]:
        if (was := re.fullmatch(pattern, old)) and (now := re.fullmatch(pattern, new)):
            return was[1] == now[1] and bool(compare(was[2], now[2]))
    return old == new


@each_release
def test_nothing_public_has_gone(release):
    today, listed = list(public()), (release / "public.txt").read_text().splitlines()
    assert len(listed) > 200
    assert [old for old in listed if not any(is_kept(old, new) for new in today)] == []


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=3)", True),
        ("f(a, /, *, b)", "f(a, b=1)", True),
        ("f(a, b=1)", "g(a, b=1)", False),
        ("f(a, b=1)", "f(a)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a, b=1)", "f(a, /, b=1)", False),
        ("f(a, b=1)", "f(a, b=1, *, c)", False),
        ("f(a, **options)", "f(a)", False),
        ("$ k run PATH --json? --to", "$ k run PATH --json? --to? --new?", True),
        ("$ k run PATH --json?", "$ k run PATH", False),
        ("$ k run PATH --json?", "$ k run PATH --json? --new", False),
        ("E is a Error, TypeError", "E is a Error", False),
        ("option frozen=False", "option frozen=True", False),
    ],
)
def test_what_counts_as_gone(old, new, kept):
    assert is_kept(old, new) == kept


def records_in(path):
    records = json.loads(path.read_text())["records"]
    return sorted(records, key=lambda record: (record["op"], record["kind"], record["size"]))


@pytest.fixture(params=["store", "exported file"])
def records(request, release):
    """The release's records, loaded into this process's store by either route."""
    written = records_in(release / "exported.json")
    if request.param == "store":
        shutil.copytree(release / "store", record_files.folder())
    else:
        assert kw.import_tuning(release / "exported.json") == len(written)
    return written


@each_release
def test_every_row_of_every_record_opens(records, tmp_path):
    kw.export_tuning(tmp_path / "again.json")
    assert records_in(tmp_path / "again.json") == records
    assert all(any(record[t] for record in records) for t in ("verdicts", "rankings"))


@each_release
@expects_a_failure
def test_the_same_calls_still_find_their_records(records, monkeypatch):
    """Pretends that this is the release's kind of machine, and that no kernel has been edited."""
    codes = {row["kernel"]: row["code"] for record in records for row in record["measurements"]}
    monkeypatch.setitem(vars(devices.HOST), "fingerprint", records[0]["machine"])
    monkeypatch.setattr(
        CandidateTable, "code_of", lambda _, each: codes.get(each.key.identifier, "new")
    )
    monkeypatch.setattr(Planner, "code", codes["planned"])
    for strategy, *call in calls():
        with kw.config(strategy=strategy, threads=1, frozen=True):
            report = kw.explain(*call)
        assert report.steps[0].measured or "won when whole plans" in report.notes[0]


@each_release
def test_the_machines_limits_are_not_measured_again(release, monkeypatch):
    (path,) = shutil.copytree(release / "store", record_files.folder()).glob("*/limits.json")
    monkeypatch.setitem(vars(devices.HOST), "fingerprint", path.parent.name)
    assert (
        machine_limits.peak_flops(1) == json.loads(path.read_text())["float32 flops on 1 threads"]
    )
