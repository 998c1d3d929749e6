"""Atheris on each reader, in a process of its own: `python -m stress.fuzzing READER RUNS`."""

import gc
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FunctionType

RUNS = {"layouts": 200_000, "identifiers": 200_000, "tuning": 5000, "onnx": 20_000}


def fuzz(name, runs):
    import atheris
    from stress.drawing import Draw
    from stress.readers import READERS

    import kernelwise.frontends.onnx.model  # noqa: F401

    # Atheris's import hook does not see the modules of an editable install.
    for each in gc.get_objects():
        if isinstance(each, FunctionType) and str(each.__module__).startswith("kernelwise."):
            atheris.instrument_func(each)
    reader = READERS[name]

    def mutated(data, most, seed):
        draw = Draw(seed)
        if reader.mutate and draw.chance(0.7):
            return reader.mutate(data, draw)[:most]
        return atheris.Mutate(data, most)

    def read(data):
        reader.read(data)

    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    corpus = Path(tempfile.mkdtemp(dir=os.environ["KERNELWISE_CACHE_DIR"]))
    for number, sample in enumerate(reader.samples()):
        (corpus / str(number)).write_bytes(sample)
    options = [
        f"-runs={runs}",
        "-seed=1",
        "-timeout=20",
        "-verbosity=0",
        "-print_final_stats=1",
        "-rss_limit_mb=0",
    ]
    options += [f"-artifact_prefix={tempfile.gettempdir()}/kernelwise-{name}-"]
    atheris.Setup([sys.argv[0], *options, str(corpus)], read, custom_mutator=mutated)
    atheris.Fuzz()


def run(scale):
    failed = []
    for name, runs in RUNS.items():
        command = [sys.executable, "-m", "stress.fuzzing", name, str(round(runs * scale))]
        if subprocess.run(command, cwd=Path(__file__).resolve().parents[1]).returncode:
            failed.append(name)
        else:
            print(f"{name}: {command[-1]} inputs", flush=True)
    assert not failed, f"these readers failed: {failed}"


if __name__ == "__main__":
    fuzz(sys.argv[1], int(sys.argv[2]))
