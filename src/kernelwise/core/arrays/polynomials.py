"""Polynomials with integer coefficients, which are the normal form of a symbolic size.

A variable is a number. A monomial is a sorted tuple of variables, with repeats for powers, and the
empty tuple is the constant term. A polynomial maps monomials to coefficients that are not zero.
"""

from collections.abc import Mapping
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]
Polynomial: TypeAlias = Mapping[Monomial, int]


def constant(number: int) -> Polynomial:
    return {(): number} if number else {}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        if value := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = value
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    if len(b) == 1 and (factor := b.get(())):
        return {monomial: coefficient * factor for monomial, coefficient in a.items()}
    total: Polynomial = {}
    for monomial, coefficient in a.items():
        shifted = {tuple(sorted(monomial + other)): value for other, value in b.items()}
        total = add(total, shifted, coefficient)
    return total


def _leading(a: Polynomial) -> Monomial:
    return max(a, key=lambda monomial: (len(monomial), monomial[::-1]))


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """`a / b` by long division, or None if that leaves a remainder."""
    quotient, divisor = {}, _leading(b)
    while a:
        top = _leading(a)
        rest = list(top)
        for variable in divisor:
            if variable not in rest:
                return None
            rest.remove(variable)
        coefficient, remainder = divmod(a[top], b[divisor])
        if remainder:
            return None
        quotient[tuple(rest)] = coefficient
        a = add(a, multiply({tuple(rest): coefficient}, b), -1)
    return quotient


def lower_bound(a: Polynomial, least: Mapping[int, int]) -> int | None:
    """A number that `a` is never below, given the variables' least values. None if none is found.

    With each variable written as its least value plus a surplus, the constant term is a bound
    whenever no other coefficient is negative.
    """
    bound, plainly_rising = 0, True
    for monomial, coefficient in a.items():
        plainly_rising &= coefficient > 0 or not monomial
        for variable in monomial:
            if variable not in least:
                return None
            plainly_rising &= least[variable] >= 0
            coefficient *= least[variable]
        bound += coefficient
    if plainly_rising:
        return bound
    if a[_leading(a)] < 0:  # which no other term can cancel
        return None
    shifted: Polynomial = {}
    for monomial, coefficient in a.items():
        term = constant(coefficient)
        for variable in monomial:
            term = multiply(term, {(variable,): 1, **constant(least[variable])})
        shifted = add(shifted, term)
    rising = all(value > 0 for monomial, value in shifted.items() if monomial)
    return bound if rising else None
