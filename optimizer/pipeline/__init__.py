"""Runs the passes in order, then writes and verifies the result."""
