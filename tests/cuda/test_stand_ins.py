"""The test device's CuPy and PyTorch offer only what the real ones do, if they are installed."""

import json
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.emulated

COMPARE = """
import functools, importlib, json, sys
library, names = json.load(sys.stdin)
try:
    module = importlib.import_module(library)
except ImportError:
    sys.exit(77)
for name, number in names.items():
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except ImportError:  # cuBLAS itself is not installed
        continue
    assert number in (None, found if isinstance(found, int) else None), (name, found)
"""


def public_names(holder, library, prefix=""):
    """Lists the stand-in's names, with the value of each constant."""
    for name, value in vars(holder).items():
        own = getattr(value, "__module__", None) == library or isinstance(value, SimpleNamespace)
        if name[0] != "_" and (own or prefix):
            yield prefix + name, value if type(value) is int else None
            if isinstance(value, SimpleNamespace) or (own and isinstance(value, type)):
                yield from public_names(value, library, f"{prefix}{name}.")


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_each_name_and_constant_is_the_real_librarys(library):
    stand_in = import_module(library)
    offered = (
        {"cuda": stand_in.cuda, "ndarray": stand_in.ndarray}
        if library == "cupy"
        else vars(stand_in)
    )
    names = dict(public_names(SimpleNamespace(**offered), library))
    assert len(names) > 30
    done = subprocess.run(
        [sys.executable, "-c", COMPARE],
        input=json.dumps([library, names]),
        text=True,
        capture_output=True,
    )
    if done.returncode == 77:
        pytest.skip(f"{library} is not installed")
    assert done.returncode == 0, done.stderr
