"""These tests need the real clients, so they run apart from the others: `make test-clients`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
