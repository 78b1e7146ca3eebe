"""What the server that forks the ranks imports for them."""

import contextlib
import gc
import importlib
import os

import torch

# Triton reads this when it is imported, which some of the modules below do.
if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"

import torch.distributed
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
import torch.utils.checkpoint

from tests.support.mindspeed_patches import patch_if_asked
from tests.support.rates import use_nominal_rates

patch_if_asked()
use_nominal_rates()

with contextlib.suppress(ImportError):
    import transformers.models.llama.modeling_llama
    import transformers.trainer  # noqa: F401

# The libraries that the selected tests name in their `imports` mark.
for name in os.environ.get("SEQPLAN_TEST_IMPORTS", "").split():
    importlib.import_module(name)

# A full collection over these modules takes a second, and makes each rank copy their pages.
gc.freeze()
