"""Op definitions, plans and dispatch through torch.library."""
