"""Start DeepSpeed on gloo ranks."""

from types import ModuleType
from unittest.mock import patch


def start_deepspeed() -> ModuleType:
    import deepspeed

    # Its shared-memory collectives would be compiled first, which takes minutes. Ulysses and ZeRO need none.
    with patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        deepspeed.init_distributed("gloo")
    return deepspeed
