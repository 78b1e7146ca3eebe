"""The private names of other libraries' trainers that seqplan overrides or reads.

A renamed method would leave our override unused without a word, so `apply` checks that each exists.
"""

from functools import reduce
from importlib import import_module

_TRAINER = (
    "_get_num_items_in_batch",
    "_save",
    "_load_rng_state",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
)
# For each kind of object: its package, the release that CI tests, and the attributes that the object must have.
# "module:name" is a global of that module.
NAMES = {
    "transformers": ("transformers", "5.27", _TRAINER),
    "accelerate": ("accelerate", "1.16", ("_models", "_optimizers", "_schedulers", "_dataloaders")),
    "trl": ("trl", "1.20", ("_prepare_inputs",)),
    "trl, fused head": ("trl", "1.20", ("trl.trainer.utils:_ChunkedLogProbFunction", "trl.trainer.utils:_use_triton")),
    "trl, generating": ("trl", "1.20", ("_generate_single_turn",)),
    "sentence-transformers": (
        "sentence-transformers",
        "6.3",
        (
            "sentence_transformers.util.distributed:all_gather",
            "sentence_transformers.util.distributed:dist",
            "sentence_transformers.base.trainer:distributed_evaluation",
        ),
    ),
    "lightning": ("lightning", "2.6", ("_accelerator_connector", "_data_connector._resolve_sampler")),
    "fabric": ("lightning", "2.6", ("_models_setup", "strategy._backward_sync_control")),
}


def require_names(host: object, kind: str) -> None:
    package, tested, names = NAMES[kind]
    for name in names:
        module, _, path = name.rpartition(":")
        try:
            reduce(getattr, path.split("."), import_module(module) if module else host)
        except (AttributeError, ImportError):
            raise ValueError(
                f"This release of {package} has no {name}, on which seqplan's support of {type(host).__name__} rests. "
                f"Install {package}=={tested}.*, with which it is tested."
            ) from None
