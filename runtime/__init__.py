"""Run a plan from `planner` on torch.distributed. Only the names in `__all__` are public."""

from planner import __version__ as __version__
from runtime.adapters.apply import apply
from runtime.adapters.megatron.attention import core_attention
from runtime.adapters.megatron.balanced import shard_megatron_batch
from runtime.adapters.model_log_probs import model_log_probs
from runtime.adapters.remove import remove, without_cp
from runtime.adapters.stats import last_plan, stats
from runtime.attn.api import attention
from runtime.attn.decode.kv_cache import KVCache
from runtime.comm.dtensor import clip_grad_norm_
from runtime.comm.mesh import mesh, with_mesh
from runtime.comm.shard_batch import shard_batch
from runtime.comm.sharding import gather, positions, shard, to_head_shards, to_token_shards
from runtime.kernels import kernels_used
from runtime.loss.cross_entropy import cross_entropy
from runtime.loss.log_probs import log_probs
from runtime.mixers.convolution import causal_conv
from runtime.mixers.delta_rule import delta_rule
from runtime.mixers.mamba2 import mamba2_scan
from runtime.parallel.grad_sync import average_gradients
from runtime.parallel.packed_batches import packed_batches
from runtime.parallel.sampler import sampler
from runtime.tools.checking.model import check

__all__ = [
    "KVCache",
    "apply",
    "attention",
    "average_gradients",
    "causal_conv",
    "check",
    "clip_grad_norm_",
    "core_attention",
    "cross_entropy",
    "delta_rule",
    "gather",
    "kernels_used",
    "last_plan",
    "log_probs",
    "mamba2_scan",
    "mesh",
    "model_log_probs",
    "packed_batches",
    "positions",
    "remove",
    "sampler",
    "shard",
    "shard_batch",
    "shard_megatron_batch",
    "stats",
    "to_head_shards",
    "to_token_shards",
    "with_mesh",
    "without_cp",
]
