"""These tests fetch real models, so they run apart from the others: `make test-models`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
