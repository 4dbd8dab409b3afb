"""Decides which constant values are stored, moves their ops to a graph of their own, and evaluates it."""
