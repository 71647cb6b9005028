"""A kernel beyond its author's choice: what its source shows, its problem, and the configs to try."""
