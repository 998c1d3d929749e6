"""The attention kernels and the op's reference, against attention by its definition."""

import numpy as np
import pytest
from attention_cases import (
    LOWEST,
    assert_attends,
    cases,
    check_fused,
    flags,
    heads,
    normal,
    packed_cases,
)
from sampling import sweep
from size_streams import general_programs, guarded, random_sizes

import kernelwise as kw
from kernelwise.core.kernels.problem import Operand
from kernelwise.functions.attention import fused_attention

SIZES = {"simd_attention": [(29, 150), (5, 7)], "simd_decode": [(1, 300), (3, 21)]}
NAMES = [name for name, _ in cases(3, 7)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kernel", SIZES)
@sweep(1 / 3, per=lambda kernel, name: kernel)
def test_kernel(kernel, name):
    with kw.config(kernel=kernel):
        for queries, keys in SIZES[kernel]:
            check_fused(dict(cases(queries, keys))[name])


def test_reference():
    with kw.config(kernel="reference"):
        for _, arguments in [*cases(5, 9), *packed_cases()]:
            check_fused(arguments)


def test_packed_sequences():
    with kw.config(kernel="simd_attention"):
        for _, arguments in packed_cases():
            check_fused(arguments)
        given = heads(40, 40)
        falling, raised = (np.array(x, "i4") for x in ([9, 3, 30, 20], [9, 9, 30, 30]))
        results = [fused_attention(**given, offsets=x) for x in (falling, raised)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("kernel", "queries"), [("simd_attention", 29), ("simd_decode", 1)])
def test_a_row_of_the_lowest_float_gives_the_mean_and_twice_that_overflows(kernel, queries):
    given = heads(queries, 200, counts=(2, 2))
    mask = np.full(200, LOWEST, "f4")
    with kw.config(kernel=kernel):
        result = fused_attention(**given, mask=mask, masked_rows="nan")
        twice = fused_attention(**given, mask=mask, bias=mask, masked_rows="nan")
    mean = np.broadcast_to(given["value"].mean(-2)[:, None], result.shape)
    np.testing.assert_allclose(result, mean, atol=1e-6)
    assert np.isnan(twice).all()


@pytest.mark.parametrize(("kernel", "queries"), [("simd_attention", 40), ("simd_decode", 2)])
@pytest.mark.parametrize("spread", [1, 30, 3000])
def test_the_error_bound_holds_and_is_not_idle(kernel, queries, spread):
    given = heads(queries, 500, 64)
    arrays = [
        given["query"] * spread,
        given["key"],
        given["value"],
        normal((queries, 500)) * spread,
    ]
    op, options = kw.attention.op, {"scale": None, "causal": False}
    problem = op.problem(op.operands, tuple(map(Operand.of, arrays)), options, None)
    expected = op.reference(problem, arrays)
    bound = op.allowed_error(problem, arrays, expected)
    with kw.config(kernel=kernel):
        assert (abs(kw.attention(*arrays) - expected) <= bound).all()
    assert np.median(bound) < 3e-4 * spread


@pytest.mark.parametrize(("kernel", "queries"), [("simd_attention", 200), ("simd_decode", 1)])
def test_the_bits_do_not_depend_on_the_threads(kernel, queries):
    given, results = heads(queries, 3000, counts=(2, 1), batch=(1,)), []
    for threads in 1, 2:
        with kw.config(kernel=kernel, threads=threads):
            results.append(kw.attention(**given))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("example", [(2, 2, 2, 2), (3, 70, 300, 20)])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_one_program_serves_every_size(example, dtype):
    sizes = [(2 + n % 2, *rest) for n, rest in enumerate(random_sizes(16, 3))]
    with general_programs():
        for n, (count, queries, keys, width) in enumerate([example, *sizes, (2, 3, 2000, 2)]):
            given = heads(
                queries, keys, width, width + 1, (count * (2 + n % 3), count), dtype=dtype
            )
            given["mask"] = flags((2, 1, queries, keys))
            given = {name: guarded(x, n) for name, x in given.items()} | {"causal": True}
            assert_attends(kw.attention(**given), given)


@pytest.mark.parametrize("transposed", [False, True])
def test_one_program_serves_one_query_at_every_length(transposed):
    with general_programs(kernel="simd_decode"):
        for n, keys in enumerate([2, 3, 15, 16, 17, 127, 128, 129, 1000]):
            given = heads(1, keys, batch=(2 + n % 2,)) | {"mask": normal((keys,))}
            key = given["key"].swapaxes(-1, -2) if transposed else given["key"]
            given = {name: guarded(x, n) for name, x in (given | {"key": key}).items()}
            given["key"] = given["key"].swapaxes(-1, -2) if transposed else given["key"]
            assert_attends(kw.attention(**given), given)


@pytest.mark.parametrize(("kernel", "queries"), [("simd_attention", 5), ("simd_decode", 1)])
def test_one_program_extends_a_cache_of_any_length(kernel, queries):
    @kw.jit
    def step(query, key, value, past_key, past_value):
        return fused_attention(query, key, value, None, None, past_key, past_value)

    with general_programs(kernel=kernel, varying={3: [2], 4: [2]}):
        for n, past in enumerate([7, 2, 127, 128, 129, 300]):
            old = heads(1, past)
            arrays = heads(queries, queries) | {f"past_{x}": old[x] for x in ("key", "value")}
            results = step(*(guarded(x, n) for x in arrays.values()))
            check_fused(arrays, lambda _: results)  # noqa: B023


def test_one_program_serves_any_packing():
    with general_programs():
        for n, lengths in enumerate([(3, 4), (90, 1, 0, 17), (2,) * 40]):
            tokens, offsets = sum(lengths), np.cumsum([0, *lengths])
            given = heads(tokens, tokens, counts=(3, 3), batch=()) | {"offsets": offsets}
            check_fused({name: guarded(x, n) for name, x in given.items()})


def test_splitting_and_merging_heads_under_jit_copies_nothing():
    def layer(qkv, weight):
        batch, length, _ = qkv.shape
        query, key, value = (
            qkv[..., at : at + 64].reshape(batch, length, 4, 16).transpose(0, 2, 1, 3)
            for at in (0, 64, 128)
        )
        return (
            kw.attention(query, key, value).transpose(0, 2, 1, 3).reshape(batch, length, 64)
            @ weight
        )

    fast, weight = kw.jit(layer), normal((64, 8))
    with general_programs(varying={0: [0, 1]}):
        results = [(x, fast(x, weight)) for x in (normal((2, 9, 192)), normal((3, 50, 192)))]
    for x, result in results:
        with kw.config(kernel="reference"):
            np.testing.assert_allclose(result, layer(x, weight), atol=2e-5)
    assert [step.op for step in kw.explain(fast, x, weight).steps] == ["attention", "matmul"]


def test_few_queries_get_the_decoding_kernel():
    for queries, kernel in (1, "simd_decode"), (64, "simd_attention"):
        (step,) = kw.explain(kw.attention, **heads(queries, 256, 64, counts=(9, 3))).steps
        assert step.kernel.variant == kernel


@pytest.mark.parametrize("kernel", ["simd_attention", "reference"])
def test_degenerate_shapes_and_other_dtypes(kernel):
    query, key, value = (x[0, 0] for x in heads(3, 5).values())
    with kw.config(kernel=kernel):
        result = kw.attention(query, key, value)
        assert_attends(result[None], {"query": query[None], "key": key[None], "value": value[None]})
        np.testing.assert_array_equal(kw.attention(query, key, value, True), result)
        np.testing.assert_array_equal(kw.attention(query, key[:0], value[:0]), np.zeros((3, 16)))
        assert kw.attention(query[:0], key, value).shape == (0, 16)
        no_width = kw.attention(query[:, :0], key[:, :0], value)
        np.testing.assert_allclose(no_width, np.tile(value.mean(0), (3, 1)), atol=1e-6)
        mixed = {
            "query": query[None].astype("i2"),
            "key": key[None].astype(">f8"),
            "value": value[None],
        }
        assert_attends(result := kw.attention(**mixed), mixed)
        assert result.dtype == "f8"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": normal((16,))}, kw.ShapeError, r"query has shape \(16,\) but must be"),
        ({"key": normal((2, 2, 5, 8))}, kw.ShapeError, "widths must be equal"),
        ({"value": normal((2, 2, 6, 16))}, kw.ShapeError, "lengths must be equal"),
        ({"value": normal((2, 4, 5, 16))}, kw.ShapeError, "equally many heads"),
        ({"query": normal((2, 3, 3, 16))}, kw.ShapeError, "2 heads do not divide 3"),
        ({"query": normal((3, 4, 3, 16))}, kw.ShapeError, "batch axes"),
        ({"mask": flags((3, 4))}, kw.ShapeError, r"scores' shape \(2, 4, 3, 5\)"),
        ({"mask": flags((1, 2, 4, 3, 5))}, kw.ShapeError, "does not broadcast"),
        ({"mask": np.ones(5, int)}, kw.DTypeError, "mask must be boolean or float, not int64"),
        ({"query": normal((2, 4, 3, 16), "c8")}, kw.DTypeError, "not defined for complex"),
        ({"scale": np.nan}, kw.Error, "scale must be a finite number"),
        ({"causal": "yes"}, kw.Error, "causal must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        kw.attention(**heads(3, 5) | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"past_key": normal((2, 2, 4, 16))}, "go together"),
        (dict.fromkeys(("past_key", "past_value"), normal((1, 2, 4, 16))), "must begin with"),
        (dict.fromkeys(("past_key", "past_value"), normal((2, 2, 4, 16), "f8")), "past_key is"),
        ({"offsets": np.arange(2)}, "offsets need equal lengths"),
        ({"offsets": np.ones(2)}, "offsets must be a vector of int32 or int64"),
        ({"bias": flags((5,))}, "bias must be float"),
        ({"window": (-1, None)}, "must not be negative"),
        ({"softcap": 0}, "softcap must be a positive"),
        ({"fill": np.inf}, "fill must be"),
        ({"masked_rows": "mean"}, "masked_rows must be"),
    ],
)
def test_bad_options_of_the_fused_op(change, message):
    with pytest.raises(kw.Error, match=message):
        fused_attention(**heads(3, 5) | change)
