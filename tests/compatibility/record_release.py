"""Keeps what a release offered and stored, for all later ones to be checked against.

    python tests/compatibility/record_release.py COMMIT

Run it with that release installed. What it writes under `releases/` is never changed.
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import kernelwise as kw

RELEASES = Path(__file__).with_name("releases")


def calls():
    """Each call with its strategy. Calls may be added for a new release, but none changed."""
    weight, x = np.ones((16, 16, 3, 3), "f4"), np.arange(1000, dtype="f4")
    twice = kw.op(lambda x: x + x, name="sample.twice")
    twice.kernel(lambda x, by: x * by, name="scaling", params={"by": [2, 3]})
    network = kw.jit(lambda x: kw.conv(kw.relu(kw.conv(x, weight)), weight))
    return [
        ("throughput", kw.sqrt, x),
        ("latency", kw.sum, x.reshape(10, 100), 1),
        ("throughput", twice, x),
        ("throughput", network, np.ones((1, 16, 12, 12), "f4")),
    ]


def main(commit):
    from test_public_names import public

    (folder := RELEASES / commit).mkdir(parents=True)
    (folder / "public.txt").write_text("\n".join(public()) + "\n")
    with TemporaryDirectory() as cache, kw.config(threads=1, budget=30):
        os.environ["KERNELWISE_CACHE_DIR"] = cache
        for strategy, *call in calls():
            with kw.config(strategy=strategy):
                kw.tune(*call)
        with kw.profile() as profile:
            kw.sqrt(np.ones(9))
        print(profile)  # which measures and stores the machine's limits
        kw.export_tuning(folder / "exported.json")
        shutil.copytree(Path(cache, "tuning"), folder / "store")


if __name__ == "__main__":
    main(*sys.argv[1:])
