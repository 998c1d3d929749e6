import sys

import numpy as np

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.codegen.llvm import compiler

from support import assert_same, run_python


def python_calls(action):
    """The names of the Python functions that run, the action itself aside."""
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return called[1:]


def test_a_hit_runs_no_python_even_with_new_scalars_and_arrays():
    function = kw.jit(lambda x, scale: x * scale)

    def calls(number):
        x = np.empty(9, "f4")
        return (
            kw.add(x, number),
            kw.add(x, int(number), out=x),
            function(x, number),
            kw.permute(x, [0]),
        )

    with kw.config(frozen=True):
        calls(1.0)
        assert python_calls(lambda: calls(2.0)) == ["calls"]


def test_calls_that_differ_in_any_way_do_not_share_a_plan(simd):
    x = np.arange(16, dtype="i4").reshape(4, 4)
    for _ in range(2):
        for a in (x, x.T, x.view("u4"), x.astype(">i4"), x[:2], x.reshape(2, 8)):
            for b in (1, True, 1.0, np.int8(1), np.float32(1), np.array(1)):
                assert_same(kw.add(a, b), a + b)


def test_new_sizes_share_an_entry_and_compile_nothing(simd):
    x = np.ones(5000, "f4")
    kw.negative(x)
    before = compiler.counts.total()
    for size in range(1, x.size):
        assert kw.negative(x[:size])[-1] == -1
    assert compiler.counts.total() == before
    assert kw.negative._entry_count() < 10


def test_exact_entries_are_bounded():
    x = np.ones(3000, "f4")
    _kwnative.invalidate()
    with kw.config(kernel="reference"):  # which has no general program
        for size in range(1, x.size):
            assert kw.negative(x[:size])[-1] == -1
    assert 500 < kw.negative._entry_count() <= 1024


def test_no_reference_to_an_argument_is_kept():
    x, out = np.ones(11), np.ones(11)
    before = sys.getrefcount(x), sys.getrefcount(out)
    for _ in range(3):
        kw.add(x, x, out=out)
        kw.jit(lambda x: x + 1)(x, out=out)
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before


def test_large_outputs_are_aligned_reused_and_ordinary(simd):
    x = np.ones(3 << 20, "f4")
    first = kw.add(x, 1)
    address, second = first.ctypes.data, kw.add(x, 2)
    assert address % 64 == 0 and first.flags.owndata and second.ctypes.data != address
    del first
    third = kw.add(x, 3)
    assert third.ctypes.data == address and (second == 3).all()
    third.resize(4 << 20, refcheck=False)
    assert (third[: x.size] == 4).all() and not third[x.size :].any()
    assert np._core.multiarray.get_handler_name(np.ones(1 << 20)) == "default_allocator"


def test_the_output_pool_is_capped(simd):
    outputs = [kw.add(np.broadcast_to(np.uint8(1), 100 << 20), 1) for _ in range(7)]
    del outputs
    assert 100 << 20 <= _kwnative.pooled_bytes() <= 512 << 20


def test_an_impossible_allocation_is_a_memory_error():
    assert (
        run_python("""
        try:
            kw.add(np.broadcast_to(1.0, (1 << 25, 1 << 25)), 1)
        except MemoryError:
            print(kw.add(1, 1))
    """)
        == "2"
    )


def test_importing_loads_no_llvm_and_starts_no_thread():
    script = """
        import sys
        print({"llvmlite", "rich", "ml_dtypes"} & set(sys.modules), kw._kwnative.worker_count())
    """
    assert run_python(script) == "set() 0"
