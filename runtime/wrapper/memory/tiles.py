"""`memory.mlp_tiles`: run each MLP and norm on one piece of the tokens after another, each under a checkpoint.

Such a module then saves only its input. transformers' RMSNorm would save three times as much, and make ten times as
much in backward, so the norms go in tiles too.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from planner.backend import Compiled
from runtime.base.patching import Forward, matching, override_forward
from runtime.base.rng import generators_of
from runtime.base.torch_internals import not_traced
from runtime.comm.dtensor import is_split_by_expert
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.sharded_tensor.tensor import ShardedTensor
from runtime.wrapper.context import CPContext, warn_once
from runtime.wrapper.proof import Proof
from runtime.wrapper.regions import ExpertsRegion, Region
from runtime.wrapper.stock import class_name, hook_origin, hooks_on, is_stock_experts, is_tokenwise

_MLP_CLASSES = ("MLP", "Mlp", "DenseActDense", "DenseGatedActDense")
_MLP_NAMES = ("mlp", "ffn", "ff", "feed_forward", "feedforward")


def prepare_tiles(compiled: Compiled, model: nn.Module) -> Callable[[], None]:
    patterns = [pattern for sequence in compiled.spec.sequences.values() for pattern in sequence.local or ()]
    declared = {module for name, module in matching(model, patterns) if _is_named_mlp(name, module)}
    found = dict(_tiled_modules(model, declared, ""))
    if all(map(_is_norm, found.values())):
        raise ValueError(
            f"memory.mlp_tiles finds no MLP in {type(model).__name__} that is known to treat each token alone. Name "
            f"yours in sequences.{next(iter(compiled.spec.sequences))}.local, like `blocks.*.mlp`, or remove the key."
        )

    def install() -> None:
        for name, module in found.items():
            override_forward(module, _InTiles(compiled, name, module, module in declared).forward)

    return install


def _tiled_modules(module: nn.Module, declared: set[nn.Module], name: str) -> Iterator[tuple[str, nn.Module]]:
    if module in declared or _is_norm(module) or _is_mlp(module) or _is_experts(module):
        yield name, module
        return
    for own, child in module.named_children():
        yield from _tiled_modules(child, declared, f"{name}.{own}".removeprefix("."))


def _is_named_mlp(name: str, module: nn.Module) -> bool:
    """`local` may also name a whole layer, whose attention needs all of the rank's tokens."""
    return name.rpartition(".")[2].lower() in _MLP_NAMES or type(module).__name__.lower().endswith(_MLP_NAMES)


def _is_norm(module: nn.Module) -> bool:
    return class_name(module).endswith("Norm") and is_tokenwise(module)


def _is_mlp(module: nn.Module) -> bool:
    name, (_, *inner) = class_name(module), module.modules()
    is_transformers = name.startswith("transformers.models.") and name.endswith(_MLP_CLASSES)
    is_known = is_transformers and len(inspect.signature(module.forward).parameters) == 1
    is_chain = name.endswith((".Sequential", ".FeedForward")) and is_tokenwise(module)
    matrices = sum(p.ndim == 2 for p in module.parameters())
    return (is_known or is_chain) and matrices > 1 and all(map(is_tokenwise, inner))


def _is_experts(module: nn.Module) -> bool:
    return is_stock_experts(module) or class_name(module).endswith(".GptOssExperts")


@dataclass
class _InTiles:
    compiled: Compiled
    name: str
    module: nn.Module
    is_declared: bool
    _proof: Proof = field(default_factory=Proof)

    @not_traced
    def forward(self, original: Forward, /, *args: object, **kwargs: object) -> object:
        call = inspect.signature(original).bind(*args, **kwargs)
        if (reason := self._obstacle(call)) is not None:
            warn_once(self.compiled, "mlp_tiles", f"{self.name} runs on all of the rank's tokens at once: {reason}.")
            return original(*args, **kwargs)
        x = call.args[0]
        if isinstance(x, ShardedTensor) and isinstance(ctx := x.context, CPContext):
            region = ExpertsRegion() if call.args[1:] else Region()
            region.draws = True
            return region(ctx, partial(self._in_turn, original, ctx.forward.on_plain_tensors), call.args, {})
        return self._in_turn(original, nullcontext, *call.args)

    def _obstacle(self, call: inspect.BoundArguments) -> str | None:
        """Modules, patches and hooks may have been added since `apply`."""
        module, (_, *inner) = self.module, self.module.modules()
        is_experts = _is_experts(module)
        is_known = is_experts or _is_norm(module) or _is_mlp(module)
        if not (self.is_declared or (is_known and self._is_proved())):
            return "its code has changed, and may mix tokens"
        if call.kwargs or len(call.args) != (3 if is_experts else 1) or not isinstance(call.args[0], Tensor):
            return "it is given more than its hidden states"
        hooks = (hook for each in inner for hook in hooks_on(each))
        if any(hook_origin(hook) != "plumbing" for hook in hooks) or any(map(is_fully_sharded, inner)):
            return "a hook inside it would run for each tile"
        return None

    def _is_proved(self) -> bool:
        if not self._proof.still_holds():
            self._proof = Proof()
        return all(map(self._proof, self.module.modules()))

    def _in_turn(
        self, original: Forward, context: Callable[[], AbstractContextManager[object]], *tensors: Tensor
    ) -> object:
        """The longest dim before the last is cut, which is that of the tokens in all but a tiny batch."""
        x = tensors[0]
        # Each call of split experts is collective, so all ranks make as many, even with empty tiles.
        is_collective = any(map(is_split_by_expert, self.module.parameters()))
        if x.ndim < 2 or isinstance(x, ShardedTensor) or (max(x.shape[:-1]) < 2 and not is_collective):
            return original(*tensors)
        dim, count = max(range(x.ndim - 1), key=x.size), self.compiled.spec.memory.mlp_tiles
        size = -(-x.shape[dim] // count)
        sizes = [min(size, max(x.shape[dim] - tile * size, 0)) for tile in range(count)]

        def run(*tile: Tensor) -> Any:
            with context():
                return original(*(tensor.contiguous() for tensor in tile))

        results, draws = [], not _is_norm(self.module)
        generator = generators_of(x.device)[-1]
        for tile in zip(*(tensor.split(sizes if is_collective else size, dim) for tensor in tensors), strict=True):
            if not torch.is_grad_enabled():
                results.append(run(*tile))
                continue
            # A copy of the generator for each tile of each layer would add up, so it is kept only where one draws.
            before = generator.get_state() if draws and not results else None
            results.append(checkpoint(run, *tile, use_reentrant=False, preserve_rng_state=draws))
            if before is not None and not self.is_declared:
                draws = not torch.equal(before, generator.get_state())
        if not isinstance(results[0], Tensor):
            raise ValueError(f"{self.name} returns a {type(results[0]).__name__}. memory.mlp_tiles needs one tensor.")
        return torch.cat(results, dim)
