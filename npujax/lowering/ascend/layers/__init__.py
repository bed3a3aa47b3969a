"""Norms, activations, losses and the other parts of a network."""
