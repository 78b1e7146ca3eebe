"""Process groups, and the transfers between ranks."""
