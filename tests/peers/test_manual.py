"""The manual's examples of `torch.compile` run, and leave nothing to PyTorch."""

import manual
import pytest


@pytest.mark.parametrize("page", ["README.md", "pytorch.md"])
def test_page(page, tmp_path):
    script = manual.scripts("py")[page]
    assert 'backend="kernelwise"' in script
    manual.run(script + "import kernelwise as kw; assert kw.stats().ops['conv'].calls", tmp_path)
