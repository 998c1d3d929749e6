"""Run the benchmarks and print their tables as Markdown. Run nothing else meanwhile."""

import argparse
import importlib
import os
import tempfile
from importlib.metadata import distributions

# These hold NumPy's BLAS to an older kernel, which would flatter us. It reads them on import.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

RACES = {
    "elementwise": "Elementwise",
    "layout": "Layout",
    "matmul": "Matmul",
    "network": "Network ops",
    "attention": "Attention",
}
STUDIES = ["peak", "tuning"]
# These have peers and downloads of their own.
ON_REQUEST = ["start", "streams", "models", "planning", "encoders", "decoders", "padding"]
ON_REQUEST += ["quantised", "jit_programs", "torch_compile", "clients", "server", "many_cores"]
SEED = 7  # of the drawn shapes
TUNING_SECONDS = 1.5
PACKAGES = ["numpy", "llvmlite", "torch", "jax", "numexpr", "opencv-python-headless"]


def describe_machine() -> None:
    import threadpoolctl

    from kernelwise.codegen.targets import host_target
    from kernelwise.core import settings
    from kernelwise.core.system import hardware

    blas = [
        pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool
    ]
    print(f"{hardware.host().model}, {settings.current().threads} threads, {host_target().name}.")
    installed = (found for name in PACKAGES for found in distributions(name=name))
    print(
        ", ".join(dict.fromkeys(f"{found.name} {found.version}" for found in installed)),
        f"(BLAS kernel: {', '.join(blas)}).",
    )


def run(family: str, only: str, rounds: int) -> None:
    import harness
    import numpy as np

    if family == "machine":
        describe_machine()
    elif family in ON_REQUEST:
        importlib.import_module(family).main(only, rounds)
    elif family in STUDIES:
        importlib.import_module(family).main()
    else:
        module = importlib.import_module(family)
        drawn = module.drawn(np.random.default_rng(SEED))
        for title, cases in ((RACES[family], module.cases()), (f"{RACES[family]}, drawn", drawn)):
            chosen = (case for case in cases if only in case.name)
            harness.report(
                title, (harness.measure(case, rounds, TUNING_SECONDS) for case in chosen)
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
    parser.add_argument("--write", action="store_true", help="put the output in the manual")
    parser.add_argument("--summary", metavar="PLACE", help="write only a summary, at this mark")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - {*RACES, *STUDIES, *ON_REQUEST}:
        parser.error(f"unknown family {', '.join(unknown)}")

    if (arguments.write or arguments.summary) and arguments.only:
        parser.error("the manual takes whole families, so --write cannot go with --only")

    if arguments.write and os.environ.get("KERNELWISE_CPU"):
        parser.error("the manual's tables are for the whole CPU, so use --summary for a named one")

    import page

    sections = {}
    for family in ["machine", *(arguments.families or [*RACES, *STUDIES])]:
        with page.copied() as output:
            run(family, arguments.only, arguments.rounds)
        sections[family] = output.getvalue()
    if arguments.write or arguments.summary:
        titles = {name: RACES[name] for name in RACES if name != "attention"} | {"models": "Models"}
        if arguments.summary:
            page.write_summary(arguments.summary, sections, titles)
        else:
            page.write(sections, titles)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # nothing tuned earlier may count
        os.environ["KERNELWISE_CACHE_DIR"] = folder
        main()
        importlib.import_module("kernelwise.runtime.cache_writer").flush()
