"""Small things that every layer uses: errors, options and sizes. Nothing here imports torch."""
