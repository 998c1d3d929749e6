"""Replaces a spelt-out layer norm, RMS norm or softmax with one call of its op."""

from math import inf, prod

from kernelwise.core.arrays.sizes import same
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.nodes import Call, Node, Reshape
from kernelwise.graph.passes.matching import (
    WIDE_FLOATS,
    Kind,
    Match,
    Op,
    Pattern,
    Subgraphs,
    array,
    number,
    power,
)

_x, _weight, _bias = array(), array(), array()
_eps, _count = number(lambda n: 0 <= n < inf), number()
_REDUCTIONS: list[Pattern] = []


def _reduced(name: str, x: Pattern) -> Pattern:
    """The axes may be kept, or put back by a reshape. `_axes_of` checks which they are."""
    call = Op(name, x)
    _REDUCTIONS.append(kept := call | Kind(Reshape, call))
    return kept


def _mean(x: Pattern) -> Pattern:
    return _reduced("mean", x) | _reduced("sum", x) / _count


def _inverse_root(x: Pattern) -> Pattern:
    return Op("divide", 1, Op("sqrt", x)) | Op("power_by_scalar", x, -0.5)


def _over_rms(x: Pattern) -> Pattern:
    """It has the weight, if there is one."""
    squares = _mean(power(x, 2)) + _eps
    root = Op("sqrt", squares) | Op("power_by_scalar", squares, 0.5)
    normal = x / root | x * (inverse := _inverse_root(squares))
    return normal * _weight | x * _weight / root | x * (inverse * _weight) | normal


_centred = _x - (_average := _mean(_x))
_scaled = _over_rms(_centred)
_factor = _inverse_root(_mean(power(_centred, 2)) + _eps) * _weight
_exponential = Op("exp", _x - _reduced("max", _x))
_NORMS = {
    "layer_norm": _scaled + _bias | _x * _factor + (_bias - _average * _factor) | _scaled,
    "rms_norm": _over_rms(_x),
    "softmax": _exponential / _reduced("sum", _exponential),
}


def _axes_of(match: Match) -> tuple[int, ...] | None:
    """The axes of x, if all the reductions are along the same ones and leave them in place."""
    found, shape = set[tuple[int, ...]](), match[_x].shape
    for node in (match[part] for part in _REDUCTIONS if part in match):
        call = node if isinstance(node, Call) else node.args[0]
        axes = call.problem.detail.axes
        if not same(node.shape, tuple(1 if at in axes else n for at, n in enumerate(shape))):
            return None
        found.add(tuple(sorted(axes)))
    axes = found.pop()
    count = match.get(_count)
    if count is not None and not same(prod(shape[axis] for axis in axes), count):
        return None
    return None if found or not axes else axes


def _along(node: Node, x: Node, axes: tuple[int, ...]) -> Node | None:
    """The node with only these axes of x, if it varies along all of them and no other."""
    wanted = tuple(n if at in axes else 1 for at, n in enumerate(x.shape))
    if not same((1,) * (len(wanted) - len(node.shape)) + node.shape, wanted):
        return None
    shape = [x.shape[axis] for axis in axes]
    return builder.as_node(builder.reshape(node, shape))


def fused_norm(root: Node, graph: Subgraphs) -> Node | None:
    if root.dtype not in WIDE_FLOATS:
        return None
    for op, pattern in _NORMS.items():
        for match in graph.matches(pattern, root):
            x = match[_x]
            if len(x.shape) != len(root.shape) or not (axes := _axes_of(match)):
                continue
            given = {p: _along(match[p], x, axes) for p in (_weight, _bias) if p in match}
            if all(given.values()):
                options = {"eps": match[_eps]} if _eps in match else {}
                axis = axes if axes[1:] else axes[0]
                operands = x, given.get(_weight), given.get(_bias)
                return builder.as_node(composites.call(op, *operands, axis=axis, **options))
    return None
