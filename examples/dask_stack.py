"""Preprocess a stack of images that no worker could hold, on a Dask cluster of two processes.

Needs the `dask` dependency group.
"""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import kernelwise as kw

WORKERS, MEMORY_LIMIT = 2, 600_000_000
STACK, CHUNK = (1024, 512, 512, 3), (8, 512, 512, 3)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@kw.jit
def prepare(images):
    return kw.convert_layout((images.astype("float32") / 255 - MEAN) / STD, "NHWC", "NCHW")


def tune_here():
    return kw.tune(prepare, np.zeros(CHUNK, np.uint8)).steps[0]


def choice_here():
    return kw.explain(prepare, np.zeros(CHUNK, np.uint8)).steps[0]


def main(client):
    # One worker measures. The others find the result in the cache folder that they share.
    tuned = client.submit(tune_here).result()

    # Stands for da.from_zarr, or any other lazy stack.
    stack = da.random.default_rng(0).integers(0, 256, STACK, np.uint8, chunks=CHUNK)
    batches = stack.map_blocks(
        prepare, chunks=(CHUNK[0], 3, *CHUNK[1:3]), meta=np.empty((0, 0, 0, 0), np.float32)
    )
    assert stack.nbytes > MEMORY_LIMIT
    means = batches.mean(axis=(0, 2, 3), dtype=np.float64).compute()
    np.testing.assert_allclose(means, (0.5 - MEAN) / STD, atol=1e-3)

    last = stack.blocks[-1].compute()
    expected = ((last.astype("float32") / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(batches.blocks[-1].compute(), expected, strict=True)

    print(f"{stack.nbytes / 1e9:.1f} GB in, {batches.nbytes / 1e9:.1f} GB out,", end=" ")
    print(f"on {WORKERS} workers limited to {MEMORY_LIMIT / 1e9:.1f} GB each.")
    for number, step in enumerate(client.run(choice_here).values()):
        # Dask starts its workers with OMP_NUM_THREADS=1, which kernelwise obeys.
        assert step.measured and (step.kernel, step.threads) == (tuned.kernel, 1)
        print(
            f"Worker {number}: {step.kernel.label}, 1 thread, {step.seconds * 1e3:.1f} ms a chunk."
        )


if __name__ == "__main__":
    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        main(client)
