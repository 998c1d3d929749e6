import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelwise as kw
from kernelwise import Kernel, KernelKey, Priority, Registry

KEY = KernelKey("matmul", "tiled", dtypes=("float32",), params={"tile": 256})


def kernel(key=KEY):
    return Kernel(key, lambda a, b: a @ b)


def test_identifiers_are_readable():
    assert KEY.identifier == "matmul/tiled@cpu[float32](tile=256)"
    key = KernelKey(
        "conv", "direct", [np.float32, "f2"], "cuda", kw.Layout("NHWC"), {"b": (1,), "a": "x"}
    )
    assert key.identifier == "conv/direct@cuda[float16,float32]:NHWC(a='x',b=(1,))"


NAMES = st.text(min_size=1, max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda items: st.lists(items, max_size=3).map(tuple),
    max_leaves=4,
)


@given(
    NAMES,
    NAMES,
    st.none() | st.lists(st.sampled_from(["float32", "q8_8", "a,b]", ">f4"]), min_size=1),
    NAMES,
    st.sampled_from([None, "NHWC", "NCHW16c"]),
    st.dictionaries(st.sampled_from(["tile", "if", "_", "größe"]), VALUES),
)
def test_identifiers_lose_nothing(op, variant, dtypes, device, layout, params):
    key = KernelKey(op, variant, dtypes, device, layout, params)
    for twin in (KernelKey.parse(key.identifier), pickle.loads(pickle.dumps(key))):
        assert twin == key and hash(twin) == hash(key)
        assert (twin.op, twin.variant, twin.device, twin.layout) == (op, variant, device, layout)
        assert twin.dtypes == (dtypes and tuple(sorted(set(dtypes))))
        assert repr(dict(twin.params)) == repr(dict(sorted(params.items())))


def test_params_of_different_types_are_different_keys():
    assert len({KernelKey("a", "b", params={"n": n}) for n in (1, 1.0, True, "1", (1,))}) == 5


@pytest.mark.parametrize(
    "arguments",
    [
        {"op": ""},
        {"variant": 3},
        {"dtypes": []},
        {"layout": "N N"},
        {"params": {"f": len}},
        {"params": {"a b": 1}},
        {"params": [1]},
    ],
)
def test_a_bad_key_is_refused(arguments):
    with pytest.raises(kw.Error):
        KernelKey(**{"op": "a", "variant": "b"} | arguments)


def test_a_key_is_taken_over_only_at_strictly_higher_priority():
    registry, first, second, third = Registry(), kernel(), kernel(), kernel()
    assert registry.register(first)
    assert not registry.register(second)
    assert not registry.register(second, Priority.LOW)
    assert registry.lookup(KEY) is first
    assert registry.register(third, priority=Priority.HIGH)
    assert registry.lookup(KEY.identifier) is third
    assert len(registry) == 1


def test_merging_follows_the_same_rule():
    other_key = KernelKey("matmul", "other")
    mine, theirs, contested = Registry(), Registry(), kernel()
    mine.register(kernel())
    theirs.register(contested, Priority.HIGH)
    theirs.register(kernel(other_key), Priority.LOW)
    assert Registry().merge(theirs, Priority.NORMAL) == 2
    assert mine.merge(theirs, Priority.NORMAL) == 1
    assert mine.lookup(KEY) is not contested
    assert mine.merge(theirs) == 1
    assert mine.lookup(KEY) is contested
    assert mine.merge(mine) == 0


@given(st.text() | st.sampled_from(["", "a/b@c(x=)", "a/b@c(x=y)", "a/b@c:!", "a/b@c(1)", None, 3]))
def test_lookup_of_anything_unknown_is_none(identifier):
    assert kw.registry.lookup(identifier) is None


def test_filter_list_unregister_and_clear():
    registry = Registry("mine")
    kernels = [kernel(KernelKey("op", "v", params={"n": n})) for n in range(4)]
    for each in kernels:
        registry.register(each)
    assert list(registry) == kernels
    assert registry.filter(lambda k: k.key.params["n"] % 2) == kernels[1::2]
    assert registry.unregister(kernels[0].key) and not registry.unregister(kernels[0].key)
    assert kernels[0] not in registry and kernels[1].key in registry
    registry.name = "renamed"
    registry.clear()
    assert repr(registry) == "<Registry 'renamed' of 0 kernels>"
    assert len(kw.registry) >= len(kw.builtin_kernels()) > 0


@pytest.mark.parametrize("wrong", [None, len, KEY, "add"])
def test_only_kernels_are_registered(wrong):
    with pytest.raises(TypeError, match="only a Kernel"):
        Registry().register(wrong)


def test_threads_that_register_one_key_and_read_at_once():
    registry, wins, barrier = Registry(), [], threading.Barrier(8)
    keys = [KernelKey("op", f"v{n}") for n in range(200)]

    def work():
        barrier.wait()
        for key in keys:
            wins.append(registry.register(kernel(key)))
            wins.append(
                registry.lookup(key) is None or not registry.filter(lambda k: k.key.op == "op")
            )

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(wins) == 16 * len(keys)
    assert sum(wins) == len(registry) == len(keys)


def test_a_change_applies_to_the_very_next_call():
    registry, x = kw.builtin_kernels(), np.ones(5)
    with kw.config(registry=registry, kernel="simd*"):
        kw.add(x, x)
        registry.clear()
        with pytest.raises(kw.NoKernelError):
            kw.add(x, x)
        registry.merge(kw.builtin_kernels())
        assert kw.add(x, x).tolist() == [2] * 5
    with kw.config(registry=Registry()):
        assert kw.add(x, x).tolist() == [2] * 5
