"""Losses and log-probabilities over sharded tokens."""
