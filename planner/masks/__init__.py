"""From a spec's mask, or a dense one, to bands."""
