"""Races frostfold against its peers. The method is in docs/benchmarks.md."""
