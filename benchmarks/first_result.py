"""Loads a model in a new process and runs it. `start.py` starts this, and reads its output."""

import sys
import time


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


def main(contender: str, model: str, threads: str, *arrays: str) -> None:
    import numpy as np

    session = session_of(contender, model, int(threads))
    feed = {p.name: np.load(a) for p, a in zip(session.get_inputs(), arrays, strict=True)}
    session.run(None, feed)
    finished = time.monotonic()  # which all processes share
    for _ in range(3):
        session.run(None, feed)
    # Unlike getrusage's figure, this one does not start from the parent's.
    with open("/proc/self/status") as lines:
        kibibytes = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    print(f'{{"finished": {finished}, "peak_bytes": {kibibytes << 10}}}')


if __name__ == "__main__":
    main(*sys.argv[1:])
