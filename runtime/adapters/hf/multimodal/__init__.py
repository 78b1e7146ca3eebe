"""Multimodal models: towers that run on their own shards, and hand their features to the decoder's."""
