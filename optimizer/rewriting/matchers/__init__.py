"""Patterns that several rules read: layers, affine maps, polynomials and masks."""
