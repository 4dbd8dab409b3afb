"""Reads a program's graph from its JSON, for the commands that do without torch."""
