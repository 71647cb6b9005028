"""Results as people and programs read them. Imports no torch."""
