"""Runs the Python in the pages of the manual. A block that is marked `py` needs PyTorch."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def scripts(mark):
    """For each page that has such blocks, all of them in order."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    block = re.compile(f"^```{mark}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = {page.name: "\n".join(block.findall(page.read_text())) for page in pages}
    return {name: script for name, script in found.items() if script}


def run(script, folder):
    (folder / "page.py").write_text(script)
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
