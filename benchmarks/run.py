"""Run the benchmarks and print their tables as Markdown. Run nothing else meanwhile."""

import argparse
import importlib
import os
import tempfile
from importlib.metadata import version

# These hold NumPy's BLAS to an older kernel, which would flatter us. It reads them on import.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

RACES = {
    "elementwise": "Elementwise",
    "layout": "Layout",
    "matmul": "Matmul",
    "network": "Network ops",
}
STUDIES = ["peak", "overheads", "tuning"]
ON_REQUEST = ["models", "planning"]  # they have peers and downloads of their own
PACKAGES = ["numpy", "llvmlite", "torch", "jax", "numexpr", "opencv-python-headless"]


def describe_machine() -> None:
    import threadpoolctl

    from kernelwise.codegen.targets import host_target
    from kernelwise.core import hardware, settings

    blas = [
        pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool
    ]
    print(f"{hardware.host().model}, {settings.current().threads} threads, {host_target().name}.")
    print(
        ", ".join(f"{name} {version(name)}" for name in PACKAGES),
        f"(BLAS kernel: {', '.join(blas)}).",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families",
        nargs="*",
        help=f"of {', '.join([*RACES, *STUDIES])}, all by default; or {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tuned", action="store_true", help="call kw.tune on each case first")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - {*RACES, *STUDIES, *ON_REQUEST}:
        parser.error(f"unknown family {', '.join(unknown)}")

    import harness

    describe_machine()
    for family in arguments.families or [*RACES, *STUDIES]:
        module = importlib.import_module(family)
        if family in ON_REQUEST:
            module.main(arguments.only, arguments.rounds)
            continue
        if family in STUDIES:
            module.main()
            continue
        chosen = (case for case in module.cases() if arguments.only in case.name)
        harness.report(
            RACES[family],
            (harness.measure(case, arguments.rounds, arguments.tuned) for case in chosen),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # nothing tuned earlier may count
        os.environ["KERNELWISE_CACHE_DIR"] = folder
        main()
