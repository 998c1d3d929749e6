"""A web application that embeds sentences with MiniLM. `server.py` starts gunicorn on it."""

import json
import os

import numpy as np

if os.environ["CONTENDER"] == "kernelwise":
    import kernelwise.onnxruntime

    kernelwise.onnxruntime.install(fallback=False)

import onnxruntime

onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ["SESSION_THREADS"])
session = onnxruntime.InferenceSession(os.environ["MODEL"], options, ["CPUExecutionProvider"])


def application(environ, start_response):
    """The request is rows of token numbers, padded with 0. The answer is their mean embeddings."""
    tokens = np.array(json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))))
    mask = (tokens > 0).astype(np.int64)
    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    (states,) = session.run(None, feed)
    weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
    body = (states * weights[..., None]).sum(1).tobytes()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
