"""A spec bound to the shapes of one batch."""
