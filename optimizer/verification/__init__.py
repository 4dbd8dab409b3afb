"""Compares two programs by running both."""
