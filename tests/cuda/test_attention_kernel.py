"""The CUDA attention kernel, against attention by its definition."""

import numpy as np
import pytest
from attention_cases import assert_attends, cases, check_fused, flags, heads, packed_cases
from gpu_kit import RAN, cuda_keys, every_kernel, on_gpu, to_gpu, to_host
from sampling import sweep
from size_streams import general_programs

import kernelwise as kw
from kernelwise.functions.attention import fused_attention

KEYS = cuda_keys("fused_attention", "cuda_attention")
CASES = dict(cases(5, 37)) | {name: x for name, x in packed_cases() if "beyond" not in name}


def forcing(key):
    def run(arguments):
        with kw.config(kernel=key):
            result = fused_attention(**{name: to_gpu(x) for name, x in arguments.items()})
        RAN.add(("fused_attention", arguments["query"].dtype.name))
        return tuple(map(to_host, result)) if isinstance(result, tuple) else to_host(result)

    return run


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("key", KEYS, ids=lambda key: key.label)
@sweep(1 / 8, per=lambda key, name: key)
def test_cases(key, name):
    check_fused(CASES[name], forcing(key))


def test_several_blocks_of_odd_widths():
    given = heads(23, 40, 67, 70, counts=(3, 1), batch=())
    for result in every_kernel(kw.attention, *given.values(), True, causal=True):
        assert_attends(result, given | {"causal": True})


def test_no_keys_give_zeros():
    result = on_gpu(kw.attention, *heads(3, 0).values())
    np.testing.assert_array_equal(result, np.zeros((2, 4, 3, 16)))


def test_a_cache_under_jit():
    arrays = CASES["long cache"].copy()
    options = {name: arrays.pop(name) for name in ("causal", "first_position")}
    step = kw.jit(lambda q, k, v, *past: fused_attention(q, k, v, None, None, *past, **options))
    results = tuple(map(to_host, step(*map(to_gpu, arrays.values()))))
    check_fused(arrays | options, lambda _: results)


def test_one_program_serves_every_length():
    with general_programs(kernel="cuda*"):
        for queries, keys in (2, 3), (19, 33), (3, 70):
            given = heads(queries, keys) | {"mask": flags((queries, keys))}
            assert_attends(to_host(kw.attention(*map(to_gpu, given.values()))), given)
