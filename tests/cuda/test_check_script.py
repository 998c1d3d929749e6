"""tools/check_on_gpu.sh, as far as it can run with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "tools/check_on_gpu.sh"


def check(results, *arguments, **environment):
    """Returns the exit status, how each stage ended, and the text of each file that it left."""
    command = [SCRIPT, *arguments, results]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    files = {path.name: path.read_text() for path in results.iterdir()}
    outcomes = dict(re.findall(r"(\S+): (.*), after", files["summary.txt"]))
    print(done.stdout, done.stderr)
    return done.returncode, outcomes, files


def test_a_short_rehearsal_passes_and_is_labelled(tmp_path):
    for unneeded in ("platformdirs", "typer"):
        (tmp_path / f"{unneeded}.py").write_text("raise ImportError('the script must not need it')")
    status, outcomes, files = check(
        tmp_path / "results",
        "--rehearse",
        PYTHON=sys.executable,
        PYTHONPATH=str(tmp_path),
        SKBUILD_CMAKE_BUILD_TYPE="Debug",  # which compiles sooner
        TEST_ARGS="-n 0 -k test_offload_uploads",
        BENCHMARK_ARGS="--first 1 --budget 0",
    )
    assert (status, [*outcomes.values()]) == (0, ["passed"] * 5)
    assert all(text.startswith("Emulated on the test device") for text in files.values())
    assert " 1 passed" in files["tests.txt"]
    assert (
        files["benchmarks.md"].count("untuned | emulated | emulated | emulated | emulated |") == 5
    )


def test_results_are_left_when_stages_hang_or_fail(tmp_path):
    python = tmp_path / "python"
    python.write_text("""#!/bin/sh
        case "$*" in
          *"-m pytest"*--gpu*) echo some tests; exec sleep 60 ;;
          benchmarks/cuda_peers.py*) echo some rows; exit 3 ;;
        esac""")
    python.chmod(0o755)
    status, outcomes, files = check(tmp_path / "results", PYTHON=str(python), LIMIT="8")
    assert status == 3
    assert outcomes["tests.txt"] == "ran out of time" and "some tests" in files["tests.txt"]
    assert outcomes["benchmarks.md"] == "failed with status 3"
    assert "some rows" in files["benchmarks.md"]
