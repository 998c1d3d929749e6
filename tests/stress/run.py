"""The stress target. docs/reliability.md says what each part does."""

import argparse
import faulthandler
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARTS = {
    "differential": "differential.run",
    "jit": "jit_programs.run",
    "threads": "concurrency.threads",
    "forks": "concurrency.forks",
    "kills": "faults.kills",
    "full-disk": "faults.full_disk",
    "program-kills": "program_faults.kills",
    "program-races": "program_faults.races",
    "program-damage": "program_faults.damage",
    "no-memory": "faults.no_memory",
    "sanitizers": "sanitizers.run",
    "fuzz": "fuzzing.run",
    "memory": "memory.run",
    "growth": "growth.run",
}
SEEDS = {"differential": 4000, "jit": 2000}


def parse_arguments():
    def part(name):
        if name not in PARTS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PARTS)}")
        return name

    def seed_range(text):
        first, last = text.split(":")
        return range(int(first), int(last))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=part, help=f"by default {', '.join(PARTS)}")
    parser.add_argument("--scale", type=float, default=1, help="the share of the usual work to do")
    parser.add_argument("--seeds", type=seed_range, help="of differential or jit, as FIRST:END")
    parser.add_argument("--cache", help="a cache folder to keep; by default a temporary one")
    parser.add_argument("--native", help="another build of the extension module to load")
    return parser.parse_args()


def load_native(path):
    spec = importlib.util.spec_from_file_location("kernelwise._kwnative", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def run_here(part, arguments):
    faulthandler.enable()
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    if arguments.native:
        load_native(arguments.native)
    # One part measures planning. The other's programs write to workspaces that pass for constants.
    if part in ("growth", "differential"):
        os.environ["KERNELWISE_PROGRAM_CACHE_MB"] = "0"
    module, name = PARTS[part].split(".")
    function = getattr(importlib.import_module(f"stress.{module}"), name)
    if part in SEEDS:
        function(arguments.seeds or range(round(SEEDS[part] * arguments.scale)))
    else:
        function(arguments.scale)


def run_apart(parts):
    """Each in its own process, so that a crash or a limit in one does not reach the next."""
    options, failed = [word for word in sys.argv[1:] if word not in PARTS], []
    for part in parts:
        print(f"--- {part}", flush=True)
        start = time.monotonic()
        if subprocess.run([sys.executable, __file__, part, *options]).returncode:
            failed.append(part)
        print(f"{part} took {time.monotonic() - start:.0f} s", flush=True)
    return f"failed: {', '.join(failed)}" if failed else 0


def main():
    arguments = parse_arguments()
    if len(arguments.parts) != 1:
        return run_apart(arguments.parts or PARTS)
    with tempfile.TemporaryDirectory(prefix="kernelwise-stress-") as folder:
        os.environ["KERNELWISE_CACHE_DIR"] = arguments.cache or folder
        try:
            return run_here(*arguments.parts, arguments)
        finally:  # or the writer would be at work in the folder while it is removed
            importlib.import_module("kernelwise.runtime.cache_writer").flush()


if __name__ == "__main__":
    sys.exit(main())
