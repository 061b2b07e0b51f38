"""The games between PyTorch networks."""
