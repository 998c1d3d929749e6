"""Loads a model in a new process and runs it. `models.py` starts this, and reads its output."""

import json
import re
import sys
import time
from pathlib import Path


def session_of(contender: str, model: str, threads: int):
    if contender == "kernelwise":
        import kernelwise as kw

        kw.set_config(threads=threads)
        return kw.load_onnx(model)
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def main(contender: str, model: str, array: str, threads: str) -> None:
    start = time.perf_counter()  # before the imports, which a user waits for too
    import numpy as np

    session = session_of(contender, model, int(threads))
    feed = {session.get_inputs()[0].name: np.load(array)}
    session.run(None, feed)
    seconds = time.perf_counter() - start
    for _ in range(3):
        session.run(None, feed)
    # Unlike getrusage's figure, this one does not start from the parent's.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": seconds, "peak_bytes": int(kibibytes) << 10}))


if __name__ == "__main__":
    main(*sys.argv[1:])
