"""Edits a graph: the rewriter and its driver, whole-graph passes, and the portable rules."""
