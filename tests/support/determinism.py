"""torch's deterministic mode, for a stretch of a test."""

from contextlib import contextmanager

import torch


@contextmanager
def deterministic():
    """The switch also fills fresh memory with nan, which equals nothing."""
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3).isnan().all()
        yield
    finally:
        torch.use_deterministic_algorithms(False)
