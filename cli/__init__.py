"""The `frostfold` command."""
