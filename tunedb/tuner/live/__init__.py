"""Tuning a kernel inside the program that calls it, on copies of its real arguments."""
