"""Whole-graph steps that run before and after the rules, for edits in which order and mutation matter."""
