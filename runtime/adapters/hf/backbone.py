"""Split a stack of layers: whole tensors go in, the layers see shards, and whole tensors come out."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from runtime.adapters.common.batch_metadata import PACKING_KWARGS
from runtime.adapters.hf.context import RUN_KEYWORD, Run
from runtime.adapters.hf.family_schema import Backbone, Split
from runtime.adapters.hf.gathered_modules import Gathered
from runtime.adapters.hf.input_shapes import PER_TOKEN
from runtime.adapters.hf.rope import global_reach
from runtime.base.patching import Forward, override_forward

# What a stack hands each layer beside the hidden states, with the tokens along dim 1.
_OF_LAYERS = ("hidden_states", "position_ids", "position_embeddings")


@dataclass(eq=False)
class SplitStack:
    """kinds: the kind of each attention module in it. crossing: those of them that read the memory."""

    stack: Backbone
    module: Any
    split: Split
    layers: list[nn.Module]
    kinds: dict[nn.Module, str] = field(default_factory=dict)
    crossing: list[nn.Module] = field(default_factory=list)
    gathered: Gathered = field(default_factory=Gathered)

    def install(self) -> None:
        self.gathered.install(self.stack.sequence)
        for layer in self.layers if self.split == "layers" or self.gathered.modules else ():
            override_forward(layer, partial(self._layer, layer))
        for module in self.kinds if self.stack.bias else ():
            override_forward(module, _without_dense_bias)

    def forward(self, run: Run, original: Forward, arguments: dict[str, Any]) -> Any:
        stack, inputs = self.stack, run.inputs[self.stack.sequence]
        given = {name: x for name, x in arguments.items() if name not in (*PACKING_KWARGS, "encoder_attention_mask")}
        given |= {"use_cache": False, "return_dict": True, RUN_KEYWORD: run}
        if "position_ids" in stack.arguments:
            given.setdefault("position_ids", inputs.position_ids)
        if stack.memory and "encoder_hidden_states" in given:
            given["encoder_hidden_states"] = run.shard(given["encoder_hidden_states"], 1, stack.memory)
        if stack.bias:
            bias = stack.bias(self.module)
            run.biases |= {module: None if module in self.crossing else bias for module in self.kinds}
        if self.split == "layers":
            output = original(**given)
        else:
            positions = given.get("position_ids", inputs.position_ids)
            with run.streams.own(), self.gathered.within(run), global_reach(self.module, positions):
                output = original(**given | self._shards(run, given) | run.extras)
            self._check_attended(run, self.module)
        return self._whole(run, output)

    def _shards(self, run: Run, given: dict[str, Any]) -> dict[str, Tensor]:
        local = {name: run.local(given[name], self.stack.sequence) for name in PER_TOKEN if name in given}
        tokens = next(iter(local.values()))
        if "position_ids" in given:
            local["position_ids"] = run.shard(given["position_ids"], -1, self.stack.sequence)
        # A mask of ones keeps transformers from taking the jumps in a shard's positions for packed documents.
        return local | {"attention_mask": torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)}

    def _layer(self, layer: nn.Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        run = kwargs.get(RUN_KEYWORD)
        if not isinstance(run, Run):
            label = type(layer).__name__
            raise ValueError(f"{label} belongs to a context-parallel model, and ran outside it. Call the model itself.")
        with self.gathered.within(run, layer):
            if self.split == "inputs":
                return original(*args, **kwargs)
            # Any layer may be the first, since others may have been dropped.
            local = partial(tree_map_only, Tensor, lambda x: run.local(x, self.stack.sequence))
            kwargs |= {name: local(kwargs[name]) for name in _OF_LAYERS if name in kwargs}
            with run.streams.own():
                output = original(*local(args[:1]), *args[1:], **kwargs)
        self._check_attended(run, layer)
        return output

    def _check_attended(self, run: Run, parent: nn.Module) -> None:
        idle = () if self.stack.memory in run.inputs else self.crossing
        inside = self.kinds if parent is self.module else parent.modules()
        run.check_attended(module for module in inside if module in self.kinds and module not in idle)

    def _whole(self, run: Run, output: Any) -> Any:
        sequence, fields = self.stack.sequence, dict(output)
        local = run.local(output.last_hidden_state, sequence)
        sees = run.head_sees if sequence == run.last else "all"
        pooler = getattr(self.module, self.stack.pooler) if self.stack.pooler else None
        whole = run.gather(local, 1, sequence) if sees == "all" or pooler is not None else local
        fields["last_hidden_state"] = {"all": whole, "local": local, "none": local[:, :0]}[sees]
        if pooler is not None:
            # The model has pooled the first token of its shard.
            fields["pooler_output"] = pooler(whole)
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(x if x is None else run.whole(x, sequence) for x in output.hidden_states)
        handed: dict[str, tuple[Tensor, ...]] = {"last_hidden_state": (local,)}
        if fields.get("router_logits"):
            handed["router_logits"] = tuple(x.view(*local.shape[:2], -1) for x in output.router_logits)
            fields["router_logits"] = tuple(run.gather(x, 1, sequence).flatten(0, 1) for x in handed["router_logits"])
        if sequence == run.last:
            run.handed |= handed
        if sees != "all":
            run.scope.enter_context(run.streams.own())
        return type(output)(**fields)


def _without_dense_bias(original: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Given any bias, the module builds none. Its attention then takes the one in `Run.biases`."""
    return original(hidden_states, *args, **kwargs | {"position_bias": hidden_states.new_empty(0)})
