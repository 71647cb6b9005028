"""Attention over many queries, and over one query and a cache."""
