"""Benchmarks and the seed builder. Run them from the checkout, as `python -m tools.NAME`."""
