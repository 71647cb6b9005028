"""What a model's modules become, and the proof for each."""
