"""Where ms-swift and Axolotl count ranks themselves. TRL and LLaMA-Factory leave that to the Trainer."""

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from planner.backend import Compiled, compiled_of
from runtime.base.patching import Forward
from runtime.comm.mesh import parallel_dims_of
from runtime.tools.launch.trainers import Launcher, around


def patch_frameworks(launcher: Launcher, program: str, arguments: list[str]) -> list[str]:
    """Returns the program's arguments."""
    compiled, arguments = compiled_of(launcher.plan).at_home(), list(arguments)
    register_post_import_hook(partial(_patch_swifts_sampler, compiled), "swift.dataloader.shard")
    register_post_import_hook(partial(_patch_axolotls_config, compiled), "axolotl.utils.config")
    launcher.before_apply.append(_fit_swifts_trainer)
    if program.startswith("swift.cli."):
        # The `swift` command turns a YAML file into flags before it starts this module.
        import_module("swift.cli.main").parse_yaml_args(arguments)
    return arguments


def _refuse_own_parallelism(framework: str, key: str, size: int | None) -> None:
    if (size or 1) > 1:
        raise ValueError(f"{framework}'s own {key} is {size}. Remove it: under runtime run, the spec splits the work.")


def _patch_swifts_sampler(compiled: Compiled, module: ModuleType) -> None:
    module.BatchSamplerShard.rank = property(lambda _: parallel_dims_of(compiled).dp_index)
    module.BatchSamplerShard.world_size = property(lambda _: parallel_dims_of(compiled).dp)
    around(module.DataLoaderShard, "__init__", partial(_seed_workers_by_replica, compiled))


def _seed_workers_by_replica(compiled: Compiled, original: Forward, *args: object, **options: Any) -> None:
    if "rank" in getattr(options.get("worker_init_fn"), "keywords", ()):
        options["worker_init_fn"] = partial(options["worker_init_fn"], rank=parallel_dims_of(compiled).dp_index)
    original(*args, **options)


def _fit_swifts_trainer(trainer: Any) -> None:
    if not any(cls.__module__.startswith("swift.") for cls in type(trainer).__mro__):
        return
    _refuse_own_parallelism("ms-swift", "sequence_parallel_size", trainer.template.sequence_parallel_size)
    if trainer.train_dataset is not None and not hasattr(trainer.train_dataset, "__len__"):
        raise ValueError("ms-swift deals a stream out to ranks, and not to replicas. Turn off streaming.")
    if getattr(trainer.args, "use_logits_to_keep", False) is None:
        # It would keep the logits of all targets on each rank. The chunked loss builds none.
        trainer.args.use_logits_to_keep = False


def _patch_axolotls_config(compiled: Compiled, module: ModuleType) -> None:
    around(module, "normalize_config", partial(_count_replicas, compiled))


def _count_replicas(compiled: Compiled, original: Forward, config: Any) -> None:
    """Axolotl multiplies its batch by the ranks, and takes the number of steps and the schedule from that."""
    for key in ("context_parallel_size", "sequence_parallel_degree", "tensor_parallel_size"):
        _refuse_own_parallelism("Axolotl", key, config.get(key))
    original(config)
    if config.ddp:
        config.batch_size //= compiled.spec.topology.cp * compiled.spec.topology.tp
    if config.device == "cpu":  # It would give each rank a GPU all the same.
        config.device_map = {"": "cpu"}
