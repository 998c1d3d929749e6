"""Einstein sums against `np.einsum`."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_graphs import assert_agrees, model_of, node
from sampling import examples, sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.graph.ir import contractions

from support import assert_same, ordinary


def model_for(equation, inputs, weights=()):
    inputs = {f"x{n}": x for n, x in enumerate(inputs)}
    weights = {f"w{n}": x for n, x in enumerate(weights)}
    einsum = node("Einsum", [*inputs, *weights], ["y"], equation=equation)
    return kw.load_onnx(model_of([einsum], inputs, weights))


def operands(equation, extents, dtype="f4"):
    terms = equation.split("->")[0].split(",")
    return [ordinary([extents[c] for c in term], dtype, n) for n, term in enumerate(terms)]


@st.composite
def sums(draw):
    """An equation, and int32 operands, on which every order of summing gives the same bits."""
    extents = {c: draw(st.sampled_from([0, 1, 2, 2, 2, 3, 3, 3, 5, 5])) for c in "abcdZ"}
    terms, arrays = [], []
    for seed in range(draw(st.sampled_from([1, 2, 2, 2, 3, 4, 7]))):
        term = draw(st.lists(st.sampled_from("abcdZ"), max_size=4))
        ones = draw(st.sets(st.sampled_from("abcdZ"), max_size=1))
        shape = [1 if c in ones else extents[c] for c in term]
        if draw(st.booleans()):
            at = draw(st.integers(0, len(term)))
            term.insert(at, "...")
            shape[at:at] = draw(st.sampled_from([[], [3], [2, 3], [2, 1]]))
        terms.append("".join(term))
        arrays.append(ordinary(shape, "i4", seed))
    equation = ", ".join(terms)
    if draw(st.booleans()):
        letters = sorted({c for c in equation if c.isalpha() and draw(st.booleans())})
        equation += " -> " + "".join(draw(st.permutations([*letters, "..."])))
    return equation, arrays


@examples(600)
@given(sums())
def test_any_equation_on_constants(case):
    equation, arrays = case
    result = contractions.einsum(contractions.parse(equation, len(arrays)), *arrays)
    assert_same(result, np.einsum(equation, *arrays))


@examples(45)
@given(sums())
def test_any_equation_on_kernels(case):
    equation, arrays = case
    with kw.config(kernel="simd*", frozen=True):
        assert_same(model_for(equation, arrays)(*arrays), np.einsum(equation, *arrays))


# Each has the number of steps that it may take.
USUAL = {
    "bhid,bhjd->bhij": 1,
    "bihd,bjhd->bhij": 1,
    "bhij,bjhd->bihd": 1,
    "bid,dhj->bihj": 1,
    "bihd,hdj->bij": 1,
    "bid,bdhj->bihj": 1,
    "bhid,ijd->bhij": 1,
    "id,dj->ji": 1,
    "i,j->ij": 1,
    "ij,ji->": 1,
    "bij,bj->bi": 1,
    "bij->bj": 1,
    "ij,jd,d->i": 2,
    "bii->b": 2,
    "iji->ji": 4,
}


@pytest.mark.parametrize("equation", USUAL)
@sweep(1 / 3)
def test_one_program_serves_every_size_and_copies_nothing(equation):
    terms = equation.split("->")[0].split(",")
    model = model_for(equation, [list(term) for term in terms])
    with general_programs():
        for n, sizes in enumerate(
            [(2, 2, 2, 2, 2), *random_sizes(8, 5, choices=(2, 3, 7, 17, 33))]
        ):
            arrays = [
                guarded(x, n) for x in operands(equation, dict(zip("bhijd", sizes, strict=True)))
            ]
            expected = np.einsum(equation, *(x.astype("f8") for x in arrays), optimize=True)
            assert_agrees(model(*arrays), expected.astype("f4"), 1e-5)
    arrays = operands(equation, dict(zip("bhijd", (2, 3, 20, 30, 40), strict=True)))
    assert len(kw.explain(model_for(equation, arrays), *arrays).steps) <= USUAL[equation]


def test_a_constant_may_come_first():
    weight, x = operands("od,bid", {"o": 50, "d": 30, "b": 2, "i": 9})
    einsum = node("Einsum", ["w", "x"], ["y"], equation="od,bid->bio")
    assert_agrees(kw.load_onnx(model_of([einsum], {"x": x}, {"w": weight}))(x), x @ weight.T)


@pytest.mark.parametrize("count", [3, 8])
def test_a_chain_is_multiplied_from_its_thin_end(count):
    """From the left, the first product would be too large to store."""
    letters, long = "abcdefghi"[:count], 300_000
    terms = [
        "Aa",
        "aB",
        "B" + letters[1],
        *map("".join, pairwise(letters[1:])),
    ]
    arrays = [np.ones([long if c.isupper() else 2 for c in term]) for term in terms]
    result = contractions.einsum(contractions.parse(",".join(terms), len(terms)), *arrays)
    assert_same(result, np.full((long, 2), long * 2.0 ** (count - 1)))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk,kl", "for 3 operands, not 2"),
        ("i.j,jk", "letters and at most one"),
        ("...i...,jk", "letters and at most one"),
        ("ij,jk->i->k", "letters and at most one"),
        ("ij,jk->ii", "has 'i' twice"),
        ("ij,jk->z", "no operand has it"),
        ("ijk,kl", "does not name the axes of shape"),
        ("i,jk", "does not name the axes of shape"),
        ("ii,jk", "have no diagonal"),
        ("ij,ik", "'i' has the extents 2 and 3"),
        ("...,...", "an axis of '...' has the extents"),
    ],
)
def test_errors(equation, message):
    with pytest.raises(kw.ModelError, match=message):
        model_for(equation, [[2, 3], [3, 4]])
