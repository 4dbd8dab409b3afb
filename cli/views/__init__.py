"""The sections of the terminal reports."""
