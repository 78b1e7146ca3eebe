"""Fit other libraries' trainers to a plan. They count ranks as data ranks, and are made to count replicas."""
