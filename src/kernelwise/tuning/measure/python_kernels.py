"""Matches an op's arguments to the parameters of a kernel written in Python."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple

from kernelwise.core.kernels.kernel import Kernel
from kernelwise.core.kernels.problem import Problem
from kernelwise.ops.definition import Op

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Convention(NamedTuple):
    """How a kernel is called. Names are those of the op's parameters, or `out`."""

    positional: tuple[str, ...]
    keywords: dict[str, str]  # from the op's name for an argument to the kernel's
    unfilled: tuple[str, ...] = ()  # parameters of the kernel that nothing would be passed to

    @property
    def taken(self) -> set[str]:
        return {*self.positional, *self.keywords}


def parameters_of(function: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return parameters_of(lambda *args, **kwargs: None)


@lru_cache(maxsize=1024)
def convention(op: Op, kernel: Kernel) -> Convention:
    """Matches by name where names agree, and else by position. Other parameters keep defaults."""
    wanted = [p for p in op.signature.parameters.values() if p.name != "out"]
    offered = parameters_of(kernel.function)
    kinds = {p.kind for p in offered}
    names = {p.name: p for p in offered if p.kind not in _VARIADIC}
    reserved = {"out", *kernel.key.params, *(p.name for p in wanted)}
    in_order = [p for p in offered if p.kind < Parameter.VAR_POSITIONAL and p.name != "out"]

    matched: dict[str, Parameter] = {"out": names["out"]} if "out" in names else {}
    extra_positional, extra_keywords = [], {}
    for index, parameter in enumerate(wanted):
        by_position = parameter.kind != Parameter.KEYWORD_ONLY
        peer = in_order[index] if by_position and index < len(in_order) else None
        required = Parameter.empty in (parameter.default, peer and peer.default)
        if parameter.name in names:
            matched[parameter.name] = names[parameter.name]
        elif peer is not None and peer.name not in reserved and required:
            matched[parameter.name] = peer
        elif peer is None and by_position and Parameter.VAR_POSITIONAL in kinds:
            extra_positional.append(parameter.name)
        elif Parameter.VAR_KEYWORD in kinds:
            extra_keywords[parameter.name] = parameter.name

    # The leading parameters go by position, which is faster and all that some functions allow.
    source = {parameter.name: name for name, parameter in matched.items()}
    positional = []
    for parameter in offered:
        if parameter.kind >= Parameter.VAR_POSITIONAL or parameter.name not in source:
            break
        positional.append(source[parameter.name])
    keywords = {name: p.name for name, p in matched.items() if name not in positional}
    filled = {*source, *kernel.key.params}
    unfilled = [name for name, p in names.items() if p.default is p.empty and name not in filled]
    return Convention((*positional, *extra_positional), keywords | extra_keywords, tuple(unfilled))


def mismatch(op: Op, kernel: Kernel) -> str | None:
    """Why the function could never be called for this op."""
    form, offered = convention(op, kernel), parameters_of(kernel.function)
    for name in kernel.key.params.keys() & op.signature.parameters.keys():
        return f"its param `{name}` is an argument of the op"
    if form.unfilled:
        return f"it needs `{form.unfilled[0]}`, which is neither an argument of the op nor a param"
    for parameter in op.signature.parameters.values():
        if parameter.default is parameter.empty and parameter.name not in form.taken:
            return f"it does not take the op's argument `{parameter.name}`"
    if not any(p.kind == p.VAR_KEYWORD for p in offered):
        for name in kernel.key.params.keys() - {p.name for p in offered}:
            return f"it does not take its param `{name}`"
    return None


def ignored_argument(op: Op, kernel: Kernel, problem: Problem) -> str | None:
    """A kernel may leave out an argument only while the call leaves it at its default."""
    # A kernel that is for one layout knows it without being told.
    taken = convention(op, kernel).taken | ({"layout"} if kernel.key.layout else set())
    parameters, options = op.signature.parameters, problem.options
    changed = [name for name in options if not _is_default(options[name], parameters[name].default)]
    for name in (*problem.names, *changed):
        if name not in taken:
            return f"it does not take `{name}`, which this call sets"
    return None


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)


def bind(op: Op, kernel: Kernel, problem: Problem) -> Callable[[Sequence[Any]], Any]:
    """The kernel as a function of the problem's inputs, followed by `out` if it takes that."""
    form, function = convention(op, kernel), kernel.function
    if form.positional == (*problem.names, "out")[: len(form.positional)] and not form.keywords:
        count, params = len(form.positional), dict(kernel.key.params)
        if count >= len(problem.names):
            return lambda operands: function(*operands[:count], **params)

    def call(operands: Sequence[Any]) -> Any:
        values = {**problem.options, **dict(zip((*problem.names, "out"), operands, strict=False))}
        keywords = {theirs: values.get(ours) for ours, theirs in form.keywords.items()}
        return function(*map(values.get, form.positional), **keywords, **kernel.key.params)

    return call
