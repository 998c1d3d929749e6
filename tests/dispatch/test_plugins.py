import pytest

from support import run_python

GOOD = """
import kernelwise as kw

@kw.op(name="double")
def double(x):
    return x * 2

@double.kernel
def at_import(x):
    return x + x

def register(registry):
    kw.negative.kernel(lambda x: -x, name="plugged", cost=lambda problem: 0, registry=registry)
"""
BROKEN = """
import kernelwise as kw

def register(registry):
    kw.abs.kernel(lambda x: abs(x), name="half_done", registry=registry)
    raise RuntimeError("no licence")
"""
REPORT = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    %s
    for _ in range(2):
        assert kw.negative(np.ones(3)).tolist() == [-1] * 3
    print(sorted(k.key.variant for k in kw.registry if not k.is_generated), *kw.stats().kernels)
for warning in caught:
    print(warning.message)
"""


def install(folder, **modules):
    info = folder / "extras-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n")
    points = [f"{name} = {name}:register" for name in modules]
    (info / "entry_points.txt").write_text("\n".join(["[kernelwise.kernels]", *points]))
    for name, source in modules.items():
        if source:
            (folder / f"{name}.py").write_text(source)


@pytest.mark.parametrize("first", ["pass", "import good"])
def test_a_plugin_serves_whoever_imports_it_first(tmp_path, first):
    install(tmp_path, good=GOOD)
    output = run_python(REPORT % first, PYTHONPATH=str(tmp_path))
    assert output == "['at_import', 'plugged'] negative/plugged@cpu"


def test_a_broken_plugin_gives_one_warning_and_leaves_nothing(tmp_path):
    install(tmp_path, broken=BROKEN, good=GOOD, missing=None)
    kernels, broken, missing = run_python(REPORT % "pass", PYTHONPATH=str(tmp_path)).splitlines()
    assert kernels == "['at_import', 'plugged'] negative/plugged@cpu"
    assert "plug-in broken (broken:register) was skipped: RuntimeError('no licence')" in broken
    assert "ModuleNotFoundError" in missing
