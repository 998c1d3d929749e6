"""kernelwise as users get it. These tests download packages: `make test-install`."""

import inspect
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
from pathlib import Path

import pytest

import kernelwise as kw

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What leans most on LLVM's interface, NumPy's rules and Typer.
TESTS_FOR_THE_OLDEST = [
    "backends/cpu/test_edge_cases.py",
    "backends/cpu/test_epilogues.py",
    "cli/test_files.py",
    "codegen/test_language.py",
    "runtime/test_object_cache.py",
    "compatibility",
    "dispatch/test_calls.py",
    "dispatch/test_dlpack.py",
    "dispatch/test_pickling.py::test_kinds_of_model",
    "frontends/numpy/test_jit.py",
    "native/test_call_cache.py",
    "frontends/onnx/test_model.py",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def install(folder, *requirements):
    if not folder.exists():
        venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder
    run(*pip, "install", "--no-compile", *requirements, cwd=ROOT)
    return folder / "bin" / "python"


def do_the_main_job(python, folder):
    """Nothing is on the path but the environment's own programs, so there is no compiler."""
    shutil.copy(HERE / "main_job.py", folder)
    environment = {"PATH": str(python.parent), "HOME": str(folder)}
    run(python, "-W", "error", "main_job.py", cwd=folder, env=environment)
    assert list(folder.rglob("objects/*.o"))


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def from_git(dist, tmp_path_factory):
    """The repository is made here, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("git")
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        sdist.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    (source / "PKG-INFO").unlink()
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
        run(*git, *arguments, cwd=source)
    return install(folder / "environment", f"git+{source.as_uri()}")


def test_from_a_git_url(from_git, tmp_path):
    do_the_main_job(from_git, tmp_path)


def test_mypy_sees_true_signatures(from_git, tmp_path):
    """Beside the examples, each function is called with its own parameters, and with one more."""
    lines = [(HERE / "typed_usage.py").read_text(), "value: Any"]
    for name in kw.__all__:
        function = getattr(kw, name)
        if callable(function) and not isinstance(function, type):
            parameters = inspect.signature(function).parameters.values()
            arguments = [
                "value" if p.kind == p.POSITIONAL_ONLY else f"{p.name}=value"
                for p in parameters
                if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            lines.append(f"kw.{name}({', '.join(arguments)})")
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                lines.append(f"kw.{name}({', '.join([*arguments, 'extra=1'])})  # type: ignore")
    (tmp_path / "usage.py").write_text("\n".join(lines))
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", from_git
    run(*mypy, "usage.py", cwd=tmp_path)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 2.0 has no wheels for this Python")
def test_a_wheel_with_the_oldest_dependencies(dist, tmp_path):
    required, onnx = (
        [requirement.replace(">=", "==") for requirement in requirements]
        for requirements in (PROJECT["dependencies"], PROJECT["optional-dependencies"]["onnx"])
    )
    python = install(tmp_path / "environment", *dist.glob("*.whl"), *required)
    do_the_main_job(python, tmp_path)
    install(tmp_path / "environment", "--group", "oldest", *required, *onnx)
    pytest = python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not larger"
    run(*pytest, *TESTS_FOR_THE_OLDEST, cwd=ROOT / "tests")
