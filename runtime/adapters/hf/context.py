"""The batch of a transformers model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.hf.internals import collected_outputs
from runtime.comm.sharding import local_positions
from runtime.wrapper.batch_metadata import Flags, TextInputs, positions_in_documents
from runtime.wrapper.context import ForwardPass
from runtime.wrapper.sdpa import SdpaBatch

RUN_KEYWORD = "seqplan_batch"
"""Under this keyword a layer that is a region gets its batch, since transformers recomputes it past every hook."""


class PretrainedBatch(SdpaBatch):
    """inputs: each sequence's documents and padding. last: the sequence whose result the head reads.

    masks: each sequence's `attention_mask` as the model is given it. The plan has all that these say.
    ahead: the base model and the stacks that this batch was read for, until each has been called.
    skips_padding: no result is read at the padding. replicated: nothing is split, as in a step of generation.
    wants_whole: the code that calls a stack is to get plain whole tensors. latest: the last stack's own batch.
    next_layers: while a stack runs, the layer to which each of its layers may hand a local result.
    document_starts: as the outermost model was given them, which need not pass them on to its stack.
    chunked: the head's projection is to make no logits, and to leave its local input in `head_input`.
    biases: the position bias, or None, of each attention module that would build a dense one.
    fuse: for a multimodal model, from the base model's arguments to those with the towers' features put in.
    folded_stack: where prefixes are shared, runs the stack on their trees. same_tokens: then [rows, local tokens], on
    the host, a number that is equal where the head's inputs are.
    extras: further arguments for the last stack. passing: the keywords that came from the caller.
    unserved: a keyword of an attention call that only the model's own attention code knows.
    """

    replicated = keeps_cache = watches_integers = False

    def __init__(
        self,
        forward: ForwardPass,
        compiled: Compiled,
        layer_types: Mapping[nn.Module, str],
        inputs: Mapping[str, TextInputs],
        last: str,
    ) -> None:
        super().__init__(forward, compiled, layer_types)
        self.inputs, self.last = inputs, last
        self.masks: dict[str, Tensor] = {}
        self.ahead: set[nn.Module] = set()
        self.skips_padding, self.wants_whole, self.chunked, self.is_lenient = True, False, False, False
        self.document_starts: Flags | None = None
        self.next_layers: Mapping[nn.Module, nn.Module] = {}
        self.latest: PretrainedBatch | None = None
        self.head_input: Tensor | None = None
        self.biases: dict[nn.Module, nn.Module | None] = {}
        self.fuse: Callable[[PretrainedBatch, dict[str, Any]], dict[str, Any]] | None = None
        self.folded_stack: Callable[..., Any] | None = None
        self.same_tokens: Tensor | None = None
        self.extras: dict[str, Any] = {}
        self.passing: set[str] = set()
        self.unserved: str | None = None

    def recorded_outputs(self) -> list[list[Any]]:
        return collected_outputs()

    def held(self, x: Tensor) -> Tensor:
        """This rank's tokens of a [rows, tokens] tensor of the last sequence, which has no gradient."""
        return x.index_select(1, local_positions(self.compiled, self.last, x.device))

    def document_positions(self) -> Tensor:
        """[rows, tokens], on the host: how far each token of the last sequence is from the start of its document."""
        return positions_in_documents(self.inputs[self.last].starts)

    def mixer_cache(self, mixer: nn.Module) -> Any:
        """The cache in which a mixer keeps its state during generation, or None."""
        return None

    def result(self, hidden: Tensor) -> Tensor:
        """What the head gets of the last stack's result."""
        return hidden
