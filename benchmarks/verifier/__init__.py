"""Measures the verifier: how many seeded faults it catches, and how many right optimizations it lets through."""
