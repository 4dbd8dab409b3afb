"""The entry points, one to a file. `frostfold` imports each on first use."""
