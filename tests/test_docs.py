"""The Python in each page of the manual runs, top to bottom."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = {
    page.name: script
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (
        script := "\n".join(
            re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        )
    )
}


@pytest.mark.parametrize("page", SCRIPTS)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[page])
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
