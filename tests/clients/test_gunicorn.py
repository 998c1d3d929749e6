import numpy as np
import pytest
import server


@pytest.mark.parametrize("preload", [False, True])
def test_workers_with_threads_give_onnx_runtimes_answers(preload, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELWISE_PROGRAM_CACHE_MB")
    setup = server.Setup(workers=2, threads=4, session_threads=2, preload=preload)
    bodies = server.requests(np.random.default_rng(0), 40)
    answers = []
    for contender in (server.OURS, server.THEIRS):
        with server.server(contender, setup, str(tmp_path)) as address:
            answers.append(server.load(address, bodies, 8)[2])
    server.compare(*answers)
