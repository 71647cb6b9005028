"""`torch.compile` with Inductor's choices, and our own ops, taken from the database."""
