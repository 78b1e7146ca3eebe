"""`generate` on a wrapped model: the prompt is split, and so is the KV cache."""
