"""Turns files, checkpoints and `ExportedProgram`s into programs, and back."""
