"""The terms in which a transformers family is described. families.py holds the descriptions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from runtime.adapters.hf.heads import Head
from runtime.adapters.hf.input_shapes import TOKEN_ARGUMENTS, tokens_of_text
from runtime.adapters.hf.multimodal.tower_schema import Media

Split = Literal["inputs", "layers"]


@dataclass(frozen=True)
class Backbone:
    """A module that carries one sequence through its layers. Callers give it whole tensors and get whole ones back.

    module: its name in the base model. layers: a pattern over the names of its layers, from the stack.
    splits: where the split may begin, the default first. At `inputs` the stack runs on a shard of the token ids. At
        `layers` the code before them sees the whole sequence, and draws the random numbers that the ranks share.
    before: the children that run before the layers.
    arguments: those that describe its sequence. unread: others that it takes, which are passed on as they are.
    tokens: from the config and the arguments to a tensor that begins with the dims [rows, tokens].
    limits: for each argument that indexes a table, the config's key for the size of the table.
    pooler: the child that makes `pooler_output` of the whole result.
    memory: the sequence of `encoder_hidden_states`, which its cross-attention reads.
    bias: from the stack to the position bias of its self-attention, where the model would build a dense one.
    """

    sequence: str = "text"
    module: str = ""
    layers: str = "layers.*"
    splits: tuple[Split, ...] = ("inputs", "layers")
    before: tuple[str, ...] = ("embed_tokens",)
    arguments: tuple[str, ...] = TOKEN_ARGUMENTS
    unread: tuple[str, ...] = ()
    tokens: Callable[[Any, dict[str, Any]], Tensor] = tokens_of_text
    limits: Mapping[str, str] = field(default_factory=lambda: {"input_ids": "vocab_size"})
    pooler: str | None = None
    memory: str | None = None
    bias: Callable[[Any], nn.Module] | None = None


@dataclass(frozen=True)
class Family:
    """heads: by the end of the class name. Any other head runs on the whole result, and computes its own loss.

    stacks: in the order in which they run. The head reads the last.
    prefix: what a spec's patterns call the base model.
    numpy_draws: the config's switch for code that draws from numpy's generator in training.
    media: the towers that feed its one stack.
    """

    heads: Mapping[str, Head]
    stacks: tuple[Backbone, ...] = (Backbone(),)
    prefix: str = "model"
    numpy_draws: str | None = None
    media: Media | None = None
