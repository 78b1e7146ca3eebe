"""Split a transformers model."""
