"""The training loop and its parts. It imports no particular model."""
