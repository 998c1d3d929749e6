"""The ops that index, order, select and resample, as parts of models."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
from indexing_nodes import (
    CASES,
    Case,
    col_to_im,
    grid_sample,
    make,
    roi_align,
    scatter_elements,
    top_k,
)
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, model_of, node, normal
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.core.errors import ArgumentError, BoundsError

X, PAIR = normal(3, 4), normal(2, 4)


def ints(*rows):
    return np.array(rows, np.int64)


def run(case):
    with kw.config(kernel="simd*"):
        return kw.load_onnx(case.model()).run(None, case.feed)


@pytest.mark.parametrize("kind", CASES)
@sweep(1 / 3)
def test_a_model_has_one_program_for_all_sizes(kind):
    """An op that is sized by data takes a second one, and so does copying a transposed output."""
    stream = [(9, 7, 11), *random_sizes(5, 3, choices=(9, 10, 16, 17, 33))]
    model = kw.load_onnx(make(kind, 1, stream[0]).model(dynamic=True))
    cases = [make(kind, 1, sizes) for sizes in stream]
    expected = [kw.load_onnx(case.model(folded=True)).run(None, {}) for case in cases]
    second = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "TopK", "RoiAlign")
    with general_programs(at_most=1 + (cases[0].op in second)):
        for n, case in enumerate(cases):
            results = model.run(None, {name: guarded(x, n) for name, x in case.feed.items()})
            for result, right in zip(results, expected[n], strict=True):
                assert_agrees(result, right, 1e-5)


def test_top_k_takes_a_k_that_follows_from_a_shape():
    nodes = [
        node("Shape", ["x"], ["length"], start=1),
        node("Min", ["length", "most"], ["k"]),
        node("TopK", ["x", "k"], ["values", "y"]),
    ]
    model = kw.load_onnx(model_of(nodes, {"x": [2, "n"]}, {"most": [100]}))
    with general_programs():
        for n, length in enumerate([7, 2, 47, 48, 99, 100, 101, 30011]):
            x = guarded(normal(2, length), n)
            np.testing.assert_array_equal(model(x), np.argsort(-x, kind="stable")[:, :100])


@pytest.mark.parametrize("kind", [scatter_elements, top_k, grid_sample, roi_align])
@sweep(1 / 2)
def test_tuning_accepts_the_kernels(kind):
    """It makes up indices, which need not suit the arrays."""
    case = make(kind, 2, (2, 3, 2))
    model, inputs = kw.load_onnx(case.model()), case.feed.values()
    with kw.config(threads=1, budget=20):
        for step in kw.tune(model, *inputs).steps:
            assert not [each.rejected for each in step.candidates if "wrong" in str(each.rejected)]
            assert any(
                each.measured and each.kernel.variant != "reference" for each in step.candidates
            )


BAD_INDICES = [
    Case("Gather", [X, ints(0, 3)], {}, 13),
    Case("GatherElements", [X, ints([0, 4], [0, 0])], {"axis": 1}, 13),
    Case("GatherElements", [X, ints([0, 0], [-5, 0])], {"axis": 1}, 13),
    Case("GatherElements", [X, ints([0, 2**32])], {}, 13),
    Case("GatherND", [X, ints([0, 4], [1, 1])], {}, 13),
    Case("GatherND", [X, ints([2**62, -(2**63)], [1, 1])], {}, 13),
    Case("ScatterElements", [X, ints([4], [0]), normal(2, 1)], {"axis": 1}, 18),
    Case("ScatterND", [X, ints([0], [-4]), PAIR], {"reduction": "add"}, 18),
    Case("TensorScatter", [X, X[:, :2].copy(), ints(0, 3, 0)], {"axis": 1}, 24),
    Case("TensorScatter", [X, X[:, :2].copy(), ints(0, -1, 0)], {"axis": 1}, 24),
    Case("ReverseSequence", [X, ints(1, 4, 1, 1)], {}, 10),
    Case("MaxUnpool", [normal(1, 1, 2), ints([[0, 3]])], {"kernel_shape": [2]}, 11),
    Case("RoiAlign", [normal(2, 1, 3, 3), PAIR, ints(0, 2)], {}, 16),
]


@pytest.mark.parametrize("case", BAD_INDICES, ids=lambda case: case.op)
@pytest.mark.parametrize("how", ["exact", "general", "reference", "profiled"])
@sweep(1 / 2)
def test_an_index_out_of_range_names_its_node(case, how):
    model = kw.load_onnx(case.model(dynamic=how == "general"))
    message = f"^{case.op} node 'under test': an index is out of bounds$"
    context = kw.config(kernel="reference" if how == "reference" else "simd*")
    with (
        kw.profile() if how == "profiled" else context,
        pytest.raises(BoundsError, match=message) as caught,
    ):
        model.run(None, case.feed)
    assert isinstance(caught.value, kw.ModelError) and isinstance(caught.value, ArgumentError)


def two_lookups():
    nodes = [node("Gather", ["table", n], [f"{n}_rows"], name=f"../{n}\n") for n in "ab"]
    nodes.append(node("Concat", ["a_rows", "b_rows"], ["y"], axis=0))
    return model_of(nodes, dict.fromkeys("ab", ints(0, 1)), {"table": X})


@pytest.mark.parametrize("op", ["Gather", "GatherElements"])
def test_a_bad_index_among_single_elements_leaves_out_as_it_was(op, simd):
    x, at, out = normal(50), np.arange(40), np.zeros(40, "f4")
    model = kw.load_onnx(model_of([node(op, ["x", "at"], ["y"])], {"x": x, "at": at}))
    with pytest.raises(BoundsError):
        model(x, np.where(at == 30, 99, at), out=out)
    assert not out.any()
    assert model(x, at, out=out) is out
    np.testing.assert_array_equal(out, x[:40])


def test_equal_steps_share_their_code_but_not_their_names():
    model, good, bad = kw.load_onnx(two_lookups()), ints(0, 1), ints(0, 3)
    for name, inputs in {"a": (bad, good), "b": (good, bad)}.items():
        out = np.zeros((4, 4), "f4")
        with pytest.raises(BoundsError, match=rf"^Gather node '\.\./{name}\\n'"):
            model(*inputs, out=out)
        assert not out.any()
    first, second = (step for step in model.steps((good, good), ()) if step.name == "gather")
    assert repr(first.task.problem) == repr(second.task.problem)
    assert "Gather node" not in repr(first.task.problem)


@pytest.mark.parametrize("dtype", ["i1", "i8", "u8"])
def test_a_mean_of_integers_is_exact(dtype):
    limits, draw = np.iinfo(dtype), np.random.default_rng(0)
    x, updates = (draw.integers(limits.min, limits.max, (n, 3), dtype) for n in (5, 9))
    indices = draw.integers(0, 4, 9)
    case = Case("ScatterND", [x, indices[:, None], updates], {"reduction": "mean"}, 29)
    for (row, column), result in np.ndenumerate(run(case)[0]):
        terms = [x[row, column].item(), *updates[indices == row, column].tolist()]
        assert result == floor(Fraction(sum(terms), len(terms)))


@pytest.mark.parametrize("rank", [1, 3])
def test_col2im_in_other_ranks(rank):
    case = col_to_im(np.random.default_rng(14), np.random.default_rng(0), 2, 2, 1, rank)
    assert_agrees(run(case)[0], ReferenceEvaluator(case.model()).run(None, case.feed)[0])


@pytest.mark.parametrize(
    ("extents", "block", "pads"),
    [
        ([8, 9], [2, 3], [0] * 4),
        ([6, 7], [4, 3], [1, 2, 1, 0]),
        ([9, 9], [2, 3], [0] * 4),
        ([10], [5], [0, 0]),
        ([4, 3, 6], [2, 1, 3], [0] * 6),
    ],
)
def test_col2im_of_blocks_that_lie_side_by_side(extents, block, pads):
    """Unless they leave a part of the image uncovered, it only moves elements."""
    padded = np.add(extents, np.reshape(pads, (2, -1)).sum(0))
    x = normal(2, 3 * np.prod(block), np.prod(padded // block))
    case = Case("Col2Im", [x, extents, block], {"strides": block, "pads": pads}, 18)
    expected = ReferenceEvaluator(case.model()).run(None, case.feed)[0]
    for dynamic in False, True:
        np.testing.assert_array_equal(kw.load_onnx(case.model(dynamic=dynamic))(x), expected)
    ops = {step.op for step in kw.explain(kw.load_onnx(case.model()), x).steps}
    assert ("scatter" in ops) == (padded % block).any()


EMPTY = [
    (Case("GatherElements", [X, np.zeros((0, 4), int)], {}, 13), (0, 4)),
    (Case("CumSum", [X[:0], [1]], {}, 14), (0, 4)),
    (Case("TopK", [X, [0]], {}, 11, 2), (3, 0)),
    (Case("ArgMax", [X[:0]], {"axis": 1}, 13), (0, 1)),
    (Case("NonZero", [X * 0], {}, 13), (2, 0)),
    (Case("NonZero", [X[:0]], {}, 13), (2, 0)),
    (Case("NonZero", [np.float32(2)], {}, 13), (0, 1)),
    (Case("Compress", [X, np.zeros(3, bool)], {"axis": 0}, 11), (0, 4)),
    (Case("Unique", [X[:0]], {}, 11, 4), (0,)),
    (Case("NonMaxSuppression", [X[None], X[None, :, :3]], {}, 11), (0, 3)),
    (
        Case("NonMaxSuppression", [X[None], X[None, :, :3], [5], None, np.float32([9])], {}, 11),
        (0, 3),
    ),
    (Case("NonMaxSuppression", [X[None, :0], X[None, :, :0], [5]], {}, 11), (0, 3)),
]


@pytest.mark.parametrize(("case", "shape"), EMPTY, ids=[case.op for case, _ in EMPTY])
def test_an_empty_result(case, shape):
    assert run(case)[0].shape == shape


def test_no_updates_leave_a_copy():
    (result,) = run(Case("ScatterND", [X, np.zeros((0, 1), int), X[:0]], {}, 18))
    assert np.array_equal(result, X) and not np.shares_memory(result, X)


FAULTS = {
    "do not fit": Case("GatherElements", [X, np.zeros((1, 5), int)], {}, 13),
    "too many coordinates": Case("GatherND", [X, ints([0, 0, 0])], {}, 13),
    "updates have shape": Case("ScatterND", [X, ints([0]), PAIR], {}, 18),
    "k is 5": Case("TopK", [X, [5]], {}, 11, 2),
    "is empty": Case("ArgMax", [X[:0]], {}, 13),
    "does not suit": Case("GridSample", [normal(1, 1, 2, 2), normal(1, 2, 2, 3)], {}, 20),
    "the image holds": Case("Col2Im", [normal(1, 4, 5), [3, 3], [2, 2]], {}, 18),
    "must fit the cache": Case("TensorScatter", [X, normal(3, 5)], {"axis": 1}, 24),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_shapes_that_do_not_fit_are_refused(cause):
    with pytest.raises(kw.ModelError, match=f"under test.*{cause}"):
        run(FAULTS[cause])
