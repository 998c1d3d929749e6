"""These tests need PyTorch, timm and transformers, and take minutes: `make test-torch`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
