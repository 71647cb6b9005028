"""Quantised weights, and products with them."""
