"""What a run has to say, as plain data. Nothing here imports torch."""
