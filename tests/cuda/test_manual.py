"""The examples in docs/cuda.md that need a device, which are marked `py`."""

import re
from pathlib import Path

import cupy
from gpu_kit import EMULATED, to_gpu, to_host
from tuning.kit import registry  # noqa: F401

PAGE = Path(__file__).parents[2] / "docs/cuda.md"


def test_the_examples_run(monkeypatch, capsys):
    blocks = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    if EMULATED:
        monkeypatch.setattr(cupy, "asarray", to_gpu, raising=False)
        monkeypatch.setattr(cupy, "asnumpy", to_host, raising=False)
        blocks = [block for block in blocks if "ElementwiseKernel" not in block]
    exec("\n".join(blocks), {"__name__": "manual"})
    assert re.search(r"cuda_tiles.*measured", capsys.readouterr().out)
