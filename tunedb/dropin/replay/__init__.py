"""Saving a kernel's call into a replay folder, and making the call again from there."""
