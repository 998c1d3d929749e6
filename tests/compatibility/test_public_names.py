"""Nothing becomes public by accident. After adding a name, run this file to write `public.txt`."""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import typer

import kernelwise as kw
import kernelwise.onnx
import kernelwise.onnxruntime
import kernelwise.testing
from kernelwise import cli
from kernelwise.core import settings
from kernelwise.core.arrays import dtypes
from kernelwise.core.kernels import problem
from kernelwise.dispatch.calls.base import Function
from kernelwise.dispatch.calls.op_function import OpFunction
from kernelwise.dispatch.calls.pickling import PicklableFunction
from kernelwise.dispatch.reports import profiler, report, statistics
from kernelwise.frontends.onnx import metadata, ports
from kernelwise.functions.quantised import QuantizedWeight

LISTING = Path(__file__).with_name("public.txt")
# Users never name these types, but are handed them.
RESULTS = [
    *(report.Report, report.Step, report.Candidate, profiler.Profile, profiler.Row),
    *(statistics.Stats, statistics.OpStats, statistics.KernelStats),
    *(ports.Port, metadata.Metadata, OpFunction, QuantizedWeight),
]
# These have more members, which are for built-in kernels.
PARTLY_PUBLIC = {
    problem.Problem: "access data_hints device inputs layout op options",
    problem.Operand: "alignment contiguous dtype ndim shape size strides",
    dtypes.DTypeInfo: "dtype itemsize name",
    kw.Kernel: "check cost function key requires supports",
    kw.Layout: "axes block channel_axis channels_first ndim permutation_to",
}


# Other modules of the package use these members. The manual does not offer them to users.
INTERNAL = {
    QuantizedWeight: "redirect",
    kw.KernelKey: "with_op",
    kw.Registry: "define has_changed initial_kernels kernels_for on_first_use "
    "priority_of transaction",
    kw.Requires: "unmet_by",
    kernelwise.onnx.Model: "inlined loaded overridable_initializers reference_nodes "
    "warn_of_reference_nodes",
    ports.Port: "dynamic_axes extents fixed_shape require_dtype require_like "
    "require_shape with_inferred",
    Function: "discard_stored keep_exact "
    "normalise_call redirected size_notes outline steps to_plain_arrays tune_call",
    PicklableFunction: "pickle_token",
    profiler.Profile: "record",
    OpFunction: "bind_arguments op split_arguments",
}


def signature(function):
    """Names, kinds and defaults. tests/installing checks the annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kernelwise")]
    names = {name for base in ours for name in vars(base)}
    names |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    names |= set(cls.__annotations__) if cls is ports.Port else set()
    names |= set(vars(cls())) if cls is kw.Registry else set()
    names -= {name for base in ours for name in INTERNAL.get(base, "").split()}
    if cls in PARTLY_PUBLIC:
        names &= set(PARTLY_PUBLIC[cls].split())
    for name in sorted(name for name in names if name[0] != "_"):
        member = getattr(cls, name, None)
        method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{cls.__name__}.{name}{signature(member) if method else ''}"


def described(name, value):
    if isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(value.__members__)}"
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{name} is a {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + (signature(value) if callable(value) else "")
        yield from members(value) if isinstance(value, type) else ()


def commands(name, command):
    options = [
        p.opts[0] + ("" if p.required else "?") if p.opts[0][0] == "-" else p.name.upper()
        for p in command.params
    ]
    yield " ".join([name, *options])
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", subcommand)


def public():
    for module in (kw, kernelwise.onnx, kernelwise.onnxruntime, kernelwise.testing):
        for name in sorted(module.__all__):
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for cls in (*RESULTS, *(cls for cls in PARTLY_PUBLIC if cls not in vars(kw).values())):
        yield from members(cls)
    for name in settings.Options.__annotations__:
        default = getattr(settings.Settings, name, None)
        yield f"option {name}={getattr(default, 'name', default)!r}"
    yield from commands("$ kernelwise", typer.main.get_command(cli.app))
    source = "".join(path.read_text() for path in Path(kw.__file__).parent.rglob("*.py"))
    yield from sorted(set(re.findall(r'"(KERNELWISE_[A-Z_]+)"', source)))


def test_names_and_signatures_are_as_listed():
    listed, found = set(LISTING.read_text().splitlines()), set(public())
    assert not listed - found, "users depend on these, which are gone or have changed"
    assert not found - listed, f"these would be public for good; if so, run {__file__}"


def test_nothing_else_looks_public_and_everything_is_documented():
    offered = {n for n in dir(kw) if n[0] != "_" and not inspect.ismodule(getattr(kw, n))}
    assert offered == set(kw.__all__)
    assert [name for name in kw.__all__ if not getattr(kw, name).__doc__] == []


if __name__ == "__main__":
    LISTING.write_text("\n".join(public()) + "\n")
