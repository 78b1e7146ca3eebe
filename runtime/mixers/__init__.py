"""Layers that mix tokens without dense attention: convolutions, recurrences and sparse attention."""
