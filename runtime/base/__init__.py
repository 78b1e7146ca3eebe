"""Helpers that know nothing of plans or ranks."""
