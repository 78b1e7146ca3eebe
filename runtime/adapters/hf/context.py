"""The context of a transformers model, and the state of its head and its stacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Final

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.hf.chain import Chain
from runtime.adapters.hf.internals import collected_outputs
from runtime.base.patching import Forward, Kwargs
from runtime.comm.sharding import local_positions
from runtime.wrapper.batch_metadata import Flags, TextInputs, positions_in_documents
from runtime.wrapper.context import ForwardState
from runtime.wrapper.found_attention import MaskRule
from runtime.wrapper.sdpa import SdpaContext

CONTEXT_KEYWORD = "seqplan_context"
"""Under this keyword a layer that is a region gets its context, since transformers recomputes it past every hook."""


@dataclass(frozen=True)
class HFBatch:
    """What has been read from the arguments of a call."""

    last: str
    """The sequence whose result the head reads."""
    inputs: Mapping[str, TextInputs] = field(default_factory=dict)
    """Each sequence's documents and padding. Empty while only the model's own code has seen the arguments."""
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    """Each sequence's `attention_mask` as the model is given it. The plan has all that these say."""
    keywords: frozenset[str] = frozenset()
    """Those that came from the caller."""
    skips_padding: bool = True
    """No result is read at the padding."""
    is_lenient: bool = False
    """A stack whose attention takes an unknown keyword may run again, on its own attention code."""
    wants_whole: bool = False
    """The code that calls a stack is to get plain whole tensors."""


@dataclass
class HeadState:
    chunked: bool = False
    """The projection makes no logits, and leaves its local input in `hidden`."""
    hidden: Tensor | None = None
    last_hidden: Tensor | None = None
    """The last stack's result."""
    same_tokens: Tensor | None = None
    """Where prefixes are shared: [rows, local tokens], on the host, a number that is equal where the inputs are."""


@dataclass
class StackState:
    pending: set[nn.Module] = field(default_factory=set)
    """The base model and the stacks that the batch was read for, until each has been called."""
    document_starts: Flags | None = None
    """As the outermost model was given them. It need not pass them on to its stack."""
    embed_media: "Callable[[HFContext, Kwargs], Kwargs] | None" = None
    """From a multimodal base model's arguments to those with the towers' features put in."""
    extras: Kwargs = field(default_factory=dict)
    """Further arguments for the last stack."""
    run_folded: "Callable[[HFContext, Forward, Kwargs], object] | None" = None
    """Where prefixes are shared, it runs the stack on their trees."""
    chain: Chain | None = None
    """While a stack runs, it hands local results from layer to layer."""
    biases: dict[nn.Module, nn.Module | None] = field(default_factory=dict)
    """The position bias, or None, of each attention module that would build a dense one."""
    mask_rule: MaskRule | None = None
    """What the latest attention call asked for, besides its padding, documents and two-way blocks."""
    unserved: str | None = None
    """A keyword of an attention call that only the model's own attention code knows."""
    latest: "HFContext | None" = None
    """The context of the last stack that has read its own arguments."""


class HFContext(SdpaContext):
    replicated = False
    """Nothing is split, as in a step of generation."""
    keeps_cache = False
    watches_integers = False

    def __init__(
        self, forward: ForwardState, compiled: Compiled, layer_types: Mapping[nn.Module, str], batch: HFBatch
    ) -> None:
        super().__init__(forward, compiled, layer_types)
        self.batch: Final = batch
        self.last: Final = batch.last
        self.head: Final = HeadState()
        self.stacks: Final = StackState()

    def release(self) -> None:
        """The graph keeps the context alive, but backward needs none of these."""
        self.head.hidden = self.head.last_hidden = self.stacks.embed_media = self.stacks.run_folded = None
        self.stacks.extras = {}

    def recorded_outputs(self) -> list[list[object]]:
        return collected_outputs(self.forward.modules[-1]) if self.forward.modules else []

    def local_tokens(self, x: Tensor) -> Tensor:
        """This rank's tokens of a [rows, tokens] tensor of the last sequence, which has no gradient."""
        return x.index_select(1, local_positions(self.compiled, self.last, x.device))

    def document_positions(self) -> Tensor:
        """[rows, tokens], on the host: how far each token of the last sequence is from the start of its document."""
        return positions_in_documents(self.batch.inputs[self.last].starts)

    def mixer_cache(self, mixer: nn.Module) -> object:
        """The cache in which a mixer keeps its state during generation, or None."""
        return None

    def result(self, hidden: Tensor) -> Tensor:
        """What the head gets of the last stack's result."""
        return hidden
