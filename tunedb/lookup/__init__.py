"""Choosing a candidate: pure functions of measurements, target and problem. Imports no torch."""
