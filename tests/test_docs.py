"""The Python in each page of the manual runs, top to bottom."""

import manual
import pytest
from onnx_graphs import normal, one_node

SCRIPTS = manual.scripts("python")


@pytest.mark.parametrize("page", SCRIPTS)
def test_page(page, tmp_path):
    script = SCRIPTS[page]
    if page == "README.md":
        model = one_node("Conv", normal(1, 3, 32, 32), normal(8, 3, 3, 3))
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        script += "assert session.engine == 'kernelwise' and scores[0].shape == (1, 8, 30, 30)"
    manual.run(script, tmp_path)
