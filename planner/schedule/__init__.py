"""The steps of one attention layer, forward and backward, and the order in which they run."""
