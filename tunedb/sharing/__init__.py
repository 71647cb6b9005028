"""Moving rows between files: import, merge, export and prune. Imports no torch."""
