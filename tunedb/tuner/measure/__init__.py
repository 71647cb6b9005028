"""Checking and timing one case."""
