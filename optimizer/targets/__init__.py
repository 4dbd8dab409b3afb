"""Lowerings to the kernels of one kind of machine."""
