"""The sections of `python -m tools.benchmark`, and what they share."""
