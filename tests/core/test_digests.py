from decimal import Decimal
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import array_api_strict as xp
import numpy as np
import pytest

from kernelwise.core.system.digests import digest

from support import run_python

SOURCE = """
import enum, functools, numpy as np
GAIN, TABLE, NAMES = 2, np.arange(4), {"a", "b", "c"}
class Mode(enum.Enum):
    FAST = 1
class Helper:
    __slots__ = ("bias",)
    def __init__(self): self.bias = 7
    def apply(self, x): return x - self.bias
    @staticmethod
    def fix(x): return x // 11
helper = Helper()
@functools.cache
def inner(x): return inner(x - 1) + 5 if x else np.sin(x)
def make(scale):
    def kernel(x, block=64, *, order="C"):
        return [helper.apply(inner(v)) * GAIN * scale + TABLE for v in x if v in NAMES], Mode.FAST
    return kernel
kernel = make(3)
"""


def digest_of(source):
    namespace = {"__name__": "cell"}
    exec(source, namespace)
    return digest(namespace["kernel"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* scale +", "* scale -"),
        ("block=64", "block=32"),
        ('order="C"', 'order="F"'),
        ("make(3)", "make(4)"),
        ("= 2,", "= 2.0,"),
        ("arange(4)", "arange(1, 5)"),
        ('"c"', '"d"'),
        ("+ 5", "+ 6"),
        ("np.sin", "np.cos"),
        ("bias = 7", "bias = 8"),
        ("x - self", "x + self"),
        ("// 11", "// 12"),
        ("FAST = 1", "FAST = 2"),
    ],
)
def test_an_edit_changes_the_digest(old, new):
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


def test_comments_position_and_process_change_nothing():
    assert digest_of("\n# moved down\n" + SOURCE) == digest_of(SOURCE)
    script = SOURCE + "from kernelwise.core.system.digests import digest; print(digest(kernel))"
    assert run_python(script, PYTHONHASHSEED="1") == run_python(script, PYTHONHASHSEED="2")


def test_an_edit_counts_however_deep_it_is():
    chain = "".join(f"def f{n}(x): return f{n + 1}(x)\n" for n in range(50)) + "kernel = f0\n"
    assert digest_of(chain + "def f50(x): return 1") != digest_of(chain + "def f50(x): return 2")


def test_values_that_differ_have_different_digests():
    a, b = [1], [2]
    values = [
        1,
        1.0,
        True,
        "1",
        (1,),
        a,
        Decimal(1),
        Decimal(2),
        np.float32(1),
        [a, b, a],
        [a, b, b],
    ]
    assert len(set(map(digest, values))) == len(values)


def test_a_modules_data_counts_unless_the_module_is_a_librarys(monkeypatch):
    knobs = ModuleType("knobs")
    kernel, before = eval("lambda x: x * knobs.FACTOR * np.pi", {"knobs": knobs, "np": np}), set()
    for knobs.FACTOR in (3, 30, np.array([3]), np.array([30])):
        assert digest(kernel) not in before
        before.add(digest(kernel))
    monkeypatch.setattr(np, "pi", 3)
    assert digest(kernel) in before


def test_every_element_of_another_librarys_array_counts():
    a, b = np.zeros((2, 5000))
    b[2500] = 1
    assert digest(xp.asarray(a)) == digest(xp.asarray(a.copy())) != digest(xp.asarray(b))


def test_a_raw_kernels_name_counts():
    raw_kernel = type("RawKernel", (SimpleNamespace,), {"__module__": "cupy._core.raw"})
    first, second = (raw_kernel(code="both functions", name=name) for name in "ab")
    assert digest(first) != digest(second)


@pytest.mark.parametrize("module", ["knobs", "package.knobs"])
def test_a_module_that_is_imported_within_the_function_counts(tmp_path, monkeypatch, module):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    path, digests = tmp_path / f"{module.replace('.', '/')}.py", []
    for factor in (3, 30, 3):
        path.write_text(f"FACTOR = {factor}")
        digests.append(digest_of(f"def kernel(x):\n from {module} import FACTOR"))
    assert digests[0] == digests[2] != digests[1]


RING = """
class Node:
    def __init__(self, weight): self.weight = weight
nodes = [Node(weight) for weight in (1, 2, 3, 4)]
for n, node in enumerate(nodes):
    node.neighbours = set([nodes[n - 1], nodes[n - 3]])
kernel = lambda x, start=nodes[0]: x
"""


@pytest.mark.parametrize("kind", ["set", "frozenset"])
def test_a_cycle_through_sets_has_a_digest_that_follows_its_contents(kind):
    ring = RING.replace("set(", f"{kind}(")
    assert digest_of(ring) == digest_of(ring)
    assert digest_of(ring) != digest_of(ring.replace("2, 3, 4", "2, 5, 4"))
    assert digest_of(ring) != digest_of(ring.replace("n - 3", "n - 2"))


def test_sets_too_deep_or_too_tangled_to_walk_still_get_their_own_digests():
    class Node:
        pass

    chain, clique = [Node() for _ in range(2000)], [Node() for _ in range(30)]
    for node, following in pairwise(chain):
        node.neighbours = {following}
    for node in clique:
        node.neighbours = set(clique)
    assert digest(chain[0]) == digest(chain[0])
    assert len({digest(chain[0]), digest(chain[1]), digest(clique[0])}) == 3
