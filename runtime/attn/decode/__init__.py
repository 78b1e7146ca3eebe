"""Generation with a KV cache that stays split over the ranks."""
