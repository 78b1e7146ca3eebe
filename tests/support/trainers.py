"""What the tests of Trainer share: its environment and its data."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

from tests.support.models import token_ids


@contextmanager
def launched():
    """The variables of torchrun on a pool's rank. accelerate keeps its state for the whole process."""
    variables = {}
    if dist.is_initialized():
        variables = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank())) | {"MASTER_ADDR": "127.0.0.1"}
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size()))
    try:
        with patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def samples(count, seed):
    rows = token_ids(count, 12, seed)
    return [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < n % 9, -100)} for n, ids in enumerate(rows)]
