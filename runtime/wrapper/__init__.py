"""What the wrappers of transformers models and of plain modules share."""
