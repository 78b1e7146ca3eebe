"""Read what a transformers model asks of its mask, without building the mask."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils

from planner.backend import Row, Shape
from runtime.adapters.hf.internals import mask_function_parts, query_span
from runtime.base.patching import Forward, Kwargs
from runtime.base.torch_internals import Operator, no_torch_function, vmap_allowed, wrapper_tensor
from runtime.base.trees import map_tensors, tensors_in
from runtime.sharded_tensor.boundary import to_whole
from runtime.wrapper.batch_metadata import runs_of
from runtime.wrapper.found_attention import MaskRule


@dataclass(frozen=True)
class _Terms:
    """What a mask function is made of. blocks and documents: a number for each token, [rows, tokens]."""

    causal: bool = False
    window: int | None = None
    two_sided_window: bool = False
    chunk: int | None = None
    blocks: Tensor | None = None
    documents: Tensor | None = None
    others: bool = field(default=False)


def _read(function: Forward, terms: _Terms) -> _Terms:
    """The terms so far, and those of a function that restricts them."""
    name, given = mask_function_parts(function)
    if name == "and_masks":
        for each in given["mask_functions"]:
            terms = _read(each, terms)
        return terms
    if name == "or_masks" and len(given["mask_functions"]) == 2 and terms == _Terms():
        first, (second, own) = given["mask_functions"][0], mask_function_parts(given["mask_functions"][1])
        terms = _read(first, terms)
        fits = second == "blockwise_overlay" and terms.causal and terms.chunk is None and terms.documents is None
        return replace(terms, blocks=own["block_sequence_ids"]) if fits else replace(terms, others=True)
    if name == "remap_positions_for_packed_sequence":
        return _read(given["mask_function"], terms)
    if name == "packed_sequence_mask_function":
        return replace(terms, documents=given["packed_sequence_mask"])
    if name == "sliding_window_overlay" and terms.window is None:
        # It hides nothing within a block that is no longer than it, and `_row` takes no other.
        return replace(terms, window=given["sliding_window"])
    if name == "bidirectional_mask_function" or terms.blocks is not None:
        return terms if terms.blocks is None else replace(terms, others=True)
    if name == "causal_mask_function":
        return replace(terms, causal=True)
    if name == "sliding_window_bidirectional_overlay" and terms.window is None:
        # A two-sided window of transformers leaves the query's own key out of its count.
        return replace(terms, window=given["sliding_window"] + 1, two_sided_window=True)
    if name == "chunked_overlay" and terms.chunk is None:
        return replace(terms, chunk=given["chunk_size"])
    return replace(terms, others=True)


class MaskNote:
    """The arguments that a model gave to its mask function.

    rule: None where the function is not made of parts that a plan has. padding: [rows, keys], False at the padding.
    """

    def __init__(self, arguments: Kwargs) -> None:
        self._arguments = arguments
        self.padding = arguments.get("attention_mask")
        self._terms = terms = _read(arguments.get("mask_function", masking_utils.causal_mask_function), _Terms())
        one_sided = terms.window is not None and not (terms.causal or terms.two_sided_window)
        offsets = any(not isinstance(x, int) or x for x in (query_span(arguments)[1], arguments.get("kv_offset", 0)))
        self.rule = None if terms.others or one_sided or offsets else MaskRule(terms.causal, terms.window, terms.chunk)
        self._shapes: dict[tuple[Shape, bool], Shape | None] = {}

    @property
    def is_plain(self) -> bool:
        """Whether the rule and the padding are all that it says."""
        return self._terms.blocks is None and self._terms.documents is None

    def keys(self, planned: Shape, *, skips_padding: bool) -> Shape | None:
        """The keys' documents, padding and two-way blocks, or None where a shape cannot hold them. Reads the device.

        planned: what the plan knows of the same tokens. skips_padding: the queries at the padding need no result.
        """
        if (planned, skips_padding) not in self._shapes:
            count = self._arguments["batch_size"]
            rows = [self._row(planned.rows[row % len(planned.rows)], row, skips_padding) for row in range(count)]
            self._shapes[planned, skips_padding] = Shape.of_rows([*filter(None, rows)]) if all(rows) else None
        return self._shapes[planned, skips_padding]

    @cached_property
    def visible(self) -> Tensor:
        """The mask itself: bool [rows, 1, queries, keys]."""
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        arguments = map_tensors(to_whole, self._arguments) | skips
        with vmap_allowed():
            mask: Any = masking_utils.sdpa_mask(**arguments)
        return to_whole(mask)

    @cached_property
    def _on_host(self) -> list[Any]:
        tensors = self.padding, self._terms.blocks, self._terms.documents
        return [None if x is None else to_whole(x).cpu().numpy() for x in tensors]

    def _row(self, row: Row, index: int, skips_padding: bool) -> Row | None:
        length = sum(row.documents)
        if any(x is not None and x.shape[1:] != (length,) for x in self._on_host):
            return None
        real, blocks, documents = (None if x is None else x[index % len(x)] for x in self._on_host)
        hidden = () if real is None else runs_of(~real.astype(bool))
        row = replace(row, padding=hidden * skips_padding, unseen=hidden * (not skips_padding))
        if documents is not None:
            ends = sorted({0, *np.cumsum(row.documents).tolist(), *(np.flatnonzero(np.diff(documents)) + 1).tolist()})
            row = replace(row, documents=tuple(stop - start for start, stop in pairwise(ends)))
        if blocks is not None:
            ends = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), length]
            runs = tuple((start, stop) for start, stop in pairwise(ends) if blocks[start] >= 0)
            too_long = self._terms.window is not None and any(b - a > self._terms.window for a, b in runs)
            if too_long or len({blocks[start] for start, _ in runs}) < len(runs):
                return None
            row = replace(row, blocks=runs)
        return row


class LazyMask(Tensor):
    """What a model gets from its mask function. Code that computes with it gets eager attention's mask."""

    note: MaskNote
    _built: Tensor | None = None

    __torch_function__ = no_torch_function()

    @classmethod
    def of(cls, note: MaskNote, shape: Any, dtype: torch.dtype, device: torch.device) -> "LazyMask":
        mask = wrapper_tensor(cls, shape, [shape[2] * shape[3], shape[2] * shape[3], shape[3], 1], 0, dtype, device)
        mask.note = note
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Any = (), kwargs: object = None) -> object:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls.of(args[0].note, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = map_tensors(lambda x: x.built() if isinstance(x, cls) else x, (args, kwargs or {}))
        return op(*args, **kwargs)

    def built(self) -> Tensor:
        if self._built is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self._built = zeros.masked_fill_(~self.note.visible, torch.finfo(self.dtype).min)
        return self._built

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({list(self.shape)}, {self.note.rule})"


def lazy_mask(**arguments: Any) -> LazyMask:
    """The mask function that is registered with transformers."""
    shape = arguments["batch_size"], 1, query_span(arguments)[0], arguments["kv_length"]
    dtype = arguments.get("dtype", torch.float32)
    dtype = dtype if dtype.is_floating_point else torch.float32
    return LazyMask.of(MaskNote(arguments), shape, dtype, torch.device(arguments.get("device", "cpu")))


def note_of(mask: object) -> MaskNote | None:
    """A mask that was built may have been changed in place, and counts as a dense one."""
    if isinstance(mask, LazyMask):
        return mask.note if mask._built is None or not mask._version else None
    return mask if isinstance(mask, MaskNote) else None


def is_dense(mask: object) -> bool:
    """Whether an `attention_mask`, or one in a dict of them by layer type, decides for each pair of tokens."""
    notes = [note_of(x) for x in tensors_in(mask) if x.ndim > 2]
    return any(note is None or note.rule is None for note in notes)


def marks_only_padding(mask: object) -> bool:
    """Whether an `attention_mask` is absent, or [rows, tokens]."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
