"""Times models end to end, through `generate` and sentence-transformers. The method is in docs/transformers.md."""
