"""Which tokens each rank holds."""
