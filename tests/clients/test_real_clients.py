"""ONNX Runtime's clients give its answers after `install(fallback=False)`, and never load it."""

import clients
import pytest

SCRIPTS = [*clients.TIMED.values(), "silero_sequence", "optimum", "insightface"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_cold_and_a_warm_process_give_onnx_runtimes_answers(script, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELWISE_PROGRAM_CACHE_MB")
    expected = clients.run_script(clients.THEIRS, script, str(tmp_path))
    for _ in ("cold", "warm"):
        clients.compare(script, clients.run_script(clients.OURS, script, str(tmp_path)), expected)
