"""Strategies: the interface that a training loop sees, and what carries it out."""
