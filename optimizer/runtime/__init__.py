"""Runs programs: what `frostfold.load` returns."""
