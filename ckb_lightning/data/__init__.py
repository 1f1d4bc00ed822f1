"""Two domains as a model takes them: split, ordered and batched."""
