"""Races frostfold against its peers. The method is in docs/benchmarks.md."""

import os

# They do their own timing, so `optimize` need not.
os.environ.setdefault("FROSTFOLD_BENCH", "0")
