"""`inputs: local`: `counts` needs no ranks, and `step` times two against DDP."""
