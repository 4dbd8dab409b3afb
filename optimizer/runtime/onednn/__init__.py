"""Layers that run on oneDNN's kernels, with weights packed for this processor."""
