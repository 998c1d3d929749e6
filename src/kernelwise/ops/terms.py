"""Builds expressions from ops: promotion, Python scalars and users' dtypes all end here.

Eager calls and traced ones share this, which is why a fused chain gives the same bits as its ops.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.dtypes import boolean, dtype_name, float32, float64, int64, uint64
from kernelwise.core.arrays.expressions import Expr
from kernelwise.core.arrays.sizes import is_symbolic
from kernelwise.core.errors import ArgumentError, DTypeError, ScalarOverflowError
from kernelwise.core.kernels.problem import Operand
from kernelwise.ops import promotion
from kernelwise.ops.elementwise_table import COMPARISONS, ELEMENTWISE, PREDICATES

NEGATIVE_POWER = "power: integers to negative integer powers are not allowed"


class NeedsNumPy(Exception):
    """A dtype that kernelwise leaves to NumPy."""


class UndecodableDType(Exception):
    """A registered dtype with no `decode`: only its own kernels can compute with it."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype


class Term(NamedTuple):
    """An argument. A Python number has a `scalar`, and takes its dtype from the others."""

    expr: Expr
    scalar: Any = None  # an int, a float, a complex or a symbolic size

    @staticmethod
    def of(index: int, operand: Operand) -> "Term":
        weak = not isinstance(operand.scalar, bool)
        return Term(Expr.input(index, operand.dtype), operand.scalar if weak else None)

    @staticmethod
    def constant(number: complex) -> "Term":
        dtype = np.dtype(complex) if type(number) is complex else Operand.of(number).dtype
        return Term(Expr.constant(number, dtype), None if dtype == boolean else number)

    @property
    def kind(self) -> promotion.Kind:
        if self.scalar is None:
            return dtypes.native(self.expr.dtype)
        return int if is_symbolic(self.scalar) else type(self.scalar)


def _info(dtype: np.dtype) -> dtypes.DTypeInfo:
    info = dtypes.lookup(dtype)
    if info is None:
        raise NeedsNumPy
    if not info.builtin and info.decode is None:
        raise UndecodableDType(dtype)
    return info


def decoded(expr: Expr) -> Expr:
    """The expression in a built-in dtype, decoded if it has a user's."""
    decode = _info(expr.dtype).decode
    return decode.substitute([expr.view(dtypes.UNSIGNED[expr.dtype.itemsize])]) if decode else expr


def converted(expr: Expr, dtype: np.dtype) -> Expr:
    """Cast from and to any dtype that can be decoded."""
    if dtype == expr.dtype:
        return expr
    expr, info = decoded(expr), _info(dtype)
    if info.decode is None or info.encode is None:
        return expr.cast(dtype)
    return info.encode.substitute([expr.cast(info.decode.dtype)]).view(dtype)


def _within(number: float, dtype: np.dtype, end: str) -> bool:
    """Whether the number is within the dtype's `lo` or `hi` end. A symbolic size is an int64."""
    limit = np.iinfo(dtype).min if end == "lo" else np.iinfo(dtype).max
    if is_symbolic(number) and abs(limit) >= 2**63 - 1:
        return True
    return bool(number >= limit if end == "lo" else number <= limit)


def _fits(number: float, dtype: np.dtype) -> bool:
    return _within(number, dtype, "lo") and _within(number, dtype, "hi")


def _cast(op: str, term: Term, dtype: np.dtype) -> Expr:
    if term.scalar is None or dtype == boolean or term.kind is complex:
        return term.expr.cast(dtype)
    if dtype.kind in "iu":
        if not _fits(term.scalar, dtype):
            raise ScalarOverflowError(f"{op}: the Python int {term.scalar} does not fit {dtype}")
        return term.expr.cast(dtype)
    # NumPy rounds a Python int to float64 first, and ml_dtypes any scalar to float32.
    expr = term.expr.cast(float64)
    return (expr.cast(float32) if dtypes.is_bfloat16(dtype) else expr).cast(dtype)


def _loop_dtypes(op: str, rule: promotion.LoopRule, terms: Sequence[Term]) -> tuple[np.dtype, ...]:
    try:
        return rule([term.kind for term in terms])
    except TypeError:
        given = " and ".join(str(getattr(term.kind, "__name__", term.kind)) for term in terms)
        raise DTypeError(f"{op}: not defined for {given}") from None


def _compare_integers(op: str, a: Term, b: Term) -> Expr:
    """Compare exactly, whatever the two types, and even if a Python int fits neither."""

    def compare(x: Expr, y: Expr, how: str = op) -> Expr:
        return Expr(how, boolean, (x, y))

    def dtype_for(term: Term, other: Term) -> np.dtype:
        number, dtype = term.scalar, other.expr.dtype
        fits = number is not None and dtype.kind in "iu" and _fits(number, dtype)
        return dtypes.native((other if fits else term).expr.dtype)

    first, second = dtype_for(a, b), dtype_for(b, a)
    x, y = a.expr.cast(first), b.expr.cast(second)
    if float64 in (first, second):  # an int beyond 64 bits: only its sign matters
        x, y = (e if e.dtype == float64 else e.cast(boolean).cast(float64) for e in (x, y))
        return compare(x, y)
    common = np.result_type(first, second)
    if common != float64:
        return compare(x.cast(common), y.cast(common))
    signed = x if first.kind == "i" else y
    negative = compare(signed.cast(int64), Expr.constant(0, int64), "less")
    if_negative = ELEMENTWISE[op].numpy(*((-1, 0) if signed is x else (0, -1)))
    otherwise = compare(x.cast(uint64), y.cast(uint64))
    return Expr("where", boolean, (negative, Expr.constant(if_negative, boolean), otherwise))


def _apply_builtin(op: str, terms: Sequence[Term]) -> Expr:
    row = ELEMENTWISE[op]
    if op in COMPARISONS and all(t.kind is int or t.expr.dtype.kind in "biu" for t in terms):
        return _compare_integers(op, *terms)
    if len(terms) == 1:
        terms = [Term(terms[0].expr)]
    *inputs, result = _loop_dtypes(op, row.loop, terms)
    if row.real_only and result.kind == "c":
        raise DTypeError(f"{op}: not defined for {result}")
    args = tuple(_cast(op, term, dtype) for term, dtype in zip(terms, inputs, strict=True))
    if op == "square":  # patterns look for a product
        return Expr("multiply", result, args * 2)
    if row.same_as and not (result.kind == "c" and ELEMENTWISE[row.same_as].real_only):
        op = row.same_as
    if op == "power" and (exponent := terms[1].scalar) is not None:
        if result.kind == "i" and exponent < 0:
            raise ArgumentError(f"{NEGATIVE_POWER}, and the exponent is {exponent}")
        op = "power_by_scalar" if dtypes.is_float(result) else op
    return Expr(op, result, args)


def _clamp_builtin(x: Term, bounds: dict[str, Term]) -> Expr:
    x = Term(x.expr)
    if x.expr.dtype.kind in "iu":  # as in np.clip, an int beyond the dtype's range bounds nothing
        bounds = {
            name: bound
            for name, bound in bounds.items()
            if bound.kind is not int or _within(bound.scalar, x.expr.dtype, name)
        }
    dtype = _loop_dtypes("clamp", promotion.common, [x, *bounds.values()])[0]
    expr = x.expr.cast(dtype)
    for name, bound in bounds.items():
        row = "maximum" if name == "lo" else "minimum"
        expr = Expr(row, dtype, (expr, _cast("clamp", bound, dtype)))
    return expr


def apply(op: str, terms: Sequence[Term], names: Sequence[str] = ()) -> Expr:
    """The op on its arguments. Only `clamp`, whose bounds are optional, needs their `names`.

    If every array has the same user's dtype, the result is encoded in it again.
    """
    plain = [term._replace(expr=decoded(term.expr)) for term in terms]
    if op == "clamp":
        expr = _clamp_builtin(plain[0], dict(zip(names[1:], plain[1:], strict=True)))
    else:
        expr = _apply_builtin(op, plain)
    values = terms[1:] if op == "where" else terms
    given = {term.expr.dtype for term in values if term.scalar is None}
    if len(given) == 1 and op not in (*PREDICATES, "bitwise_count") and not _info(*given).builtin:
        return converted(expr, *given)
    return expr


def cast_to_out(op: str, expr: Expr, dtype: np.dtype) -> Expr:
    """Cast to the dtype of `out`, if NumPy's `same_kind` rule allows it."""

    def stand_in(dtype: np.dtype) -> np.dtype:
        decode = _info(dtype).decode
        plain = decode.dtype if decode else dtype
        return dtypes.float16 if dtypes.is_bfloat16(plain) else plain

    if dtype != expr.dtype and not np.can_cast(stand_in(expr.dtype), stand_in(dtype), "same_kind"):
        raise DTypeError(
            f"{op}: the result is {dtype_name(expr.dtype)} but out is {dtype_name(dtype)}, "
            "which the casting rule 'same_kind' does not allow"
        )
    return converted(expr, dtype)


def negative_exponents(expr: Expr) -> Expr | None:
    """True wherever the expression would raise an integer to a negative power."""
    found = None
    for node in expr.nodes():
        if node.op == "power" and node.dtype.kind == "i":
            given = node.args[1].args[0] if node.args[1].op == "cast" else node.args[1]
            if given.op == "constant" and 0 <= given.number <= np.iinfo(node.dtype).max:
                continue
            negative = Expr("less", boolean, (node.args[1], Expr.constant(0, node.dtype)))
            found = Expr("bitwise_or", boolean, (found, negative)) if found else negative
    return found
