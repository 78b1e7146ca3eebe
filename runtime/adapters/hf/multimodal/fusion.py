"""Read the images and sounds of a batch, and put their features into the decoder's shard of the embeddings."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from planner.backend import Compiled, Features, Ints, Shape, ints
from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import HFContext
from runtime.adapters.hf.inputs import read_sequences, tokens_of_text, without_placeholders
from runtime.adapters.hf.internals import ADD_DEEPSTACK
from runtime.adapters.hf.masks import marks_only_padding
from runtime.adapters.hf.multimodal.towers import PackedMedia, SplitTower, Tower
from runtime.base.patching import Forward, Kwargs, override_forward
from runtime.comm.collectives import shared_input
from runtime.comm.transport import Group
from runtime.parallel.fsdp_internals import is_fully_sharded
from runtime.sharded_tensor.boundary import from_local, to_local, to_whole
from runtime.sharded_tensor.tensor import split_dim
from runtime.wrapper.batch_metadata import TextInputs, check_shape, runs_of
from runtime.wrapper.context import current_context


@dataclass(frozen=True, eq=False)
class Feed:
    """One tower's part of a batch. blank: the arguments of a stand-in, whose features go nowhere."""

    split: SplitTower
    packed: PackedMedia
    placed: Features
    blank: Kwargs | None = None


@dataclass(frozen=True, eq=False)
class Fused:
    """A batch with its media. ids: with 0 for a placeholder outside the vocabulary. positions: the decoder's."""

    text: TextInputs
    ids: Tensor | None
    positions: Tensor
    feeds: tuple[Feed, ...]

    @property
    def shapes(self) -> dict[str, Shape]:
        return {feed.split.tower.sequence: Shape((feed.packed.row,)) for feed in self.feeds}


@dataclass(eq=False)
class Fusion:
    """Stands in for the part of the base model's forward that comes before its decoder."""

    base: Any
    decoder: SplitStack
    towers: list[SplitTower]
    rotary: tuple[str, ...] | None
    """Where the base model computes multimodal rotary positions, the arguments that only those read."""
    blocks: str | None
    """The argument that marks with 1 the runs of tokens that see each other both ways."""

    @property
    def arguments(self) -> list[str]:
        """Those that it takes beside the text."""
        names = [name for split in self.towers for name in (*split.tower.placeholders.values(), *split.tower.others)]
        return [*names, *(self.rotary or ()), *filter(None, [self.blocks])]

    def read(self, arguments: Kwargs) -> Fused:
        """Nothing is sent here, so one rank may raise alone."""
        stack, config, own = self.decoder.stack, self.decoder.module.config, dict(arguments)
        tokens = tokens_of_text(config, own)
        if "input_ids" in own:
            own["input_ids"] = without_placeholders(self.base.config, own["input_ids"])
        positions = arguments.get("position_ids")
        if self.rotary is not None and isinstance(positions, Tensor) and positions.ndim == 3:
            check_shape("position_ids", positions, (4 if len(positions) == 4 else 3, *tokens.shape[:2]))
        text = read_sequences(config, [stack], own)[stack.sequence]
        if self.blocks in arguments:
            marks = arguments[self.blocks]
            check_shape(self.blocks, marks, text.real.shape)
            text = replace(text, blocks=tuple(map(runs_of, (marks == 1).cpu().numpy())))
        feeds = tuple(filter(None, (self._feed(split, arguments) for split in self.towers)))
        if positions is None and self.rotary is not None:
            positions = self._rotary_positions(arguments, tokens)
        return Fused(text, own.get("input_ids"), text.position_ids if positions is None else positions, feeds)

    def needs_blanks(self, compiled: Compiled, *, training: bool) -> bool:
        """A caller's own FSDP or DDP waits for every replica in each layer that one of them runs."""
        if compiled.spec.topology.weights != "external":
            return False
        return training or any(map(is_fully_sharded, self.base.modules()))

    def with_blanks(self, fused: Fused, replicas: Group) -> Fused:
        """With a stand-in for each tower that only other replicas need."""
        own = {feed.split: feed for feed in fused.feeds}
        wanted = np.any(replicas.all_gather([split in own for split in self.towers]), axis=0)
        for split in (split for split, needed in zip(self.towers, wanted, strict=True) if needed and split not in own):
            blank = split.tower.blank(self.base)
            packed = split.tower.pack(self.base, blank)
            assert packed is not None, "a blank has one image or clip"
            own[split] = Feed(split, packed, Features(ints([]), packed.merge, ints([])), blank)
        return replace(fused, feeds=tuple(own[split] for split in self.towers if split in own))

    def embedded(self, fused: Fused, ctx: HFContext, arguments: Kwargs) -> Kwargs:
        """The base model's arguments, with this rank's embeddings in place of the ids, images and sounds."""
        given = {name: x for name, x in arguments.items() if name not in ("input_ids", *self.arguments)}
        given |= {"position_ids": fused.positions, "use_cache": False}
        if fused.ids is None and not fused.feeds:
            return given
        if fused.ids is None:
            x = given["inputs_embeds"]
        else:
            x = self.decoder.module.get_input_embeddings()(ctx.distribute(fused.ids, 1, ctx.last))
        if not fused.feeds:
            return given | {"inputs_embeds": x}
        x = ctx.local(x, 1, ctx.last)
        media = {name: shared_input(ctx.group, y) if isinstance(y, Tensor) else y for name, y in arguments.items()}
        for feed in fused.feeds:
            rows = feed.split.features(ctx, feed.packed, feed.placed, feed.blank or media, x.device).to(x.dtype)
            where = _placeholders(ctx, fused.text, feed.placed, x)
            x = x.masked_scatter(where[..., None], rows[:, 0])
            if rows.shape[1] > 1:
                ctx.stacks.extras |= {"visual_pos_masks": where, "deepstack_visual_embeds": list(rows[:, 1:].unbind(1))}
        return given | {"inputs_embeds": from_local(ctx, x, 1, ctx.placement(ctx.last))}

    def _feed(self, split: SplitTower, arguments: Kwargs) -> Feed | None:
        tower = split.tower
        given = [name for name in tower.placeholders.values() if name in arguments]
        packed = tower.pack(self.base, arguments) if given else None
        if "input_ids" not in arguments:
            if given:
                raise ValueError(f"{given[0]} needs input_ids, in which its placeholders are found. Pass those.")
            return None
        places = self._places(tower, arguments["input_ids"], packed)
        if packed is None:
            return None
        places = places if packed.slots is None else places[packed.slots]
        return Feed(split, packed, Features(packed.starts, packed.merge, places))

    def _places(self, tower: Tower, ids: Tensor, packed: PackedMedia | None) -> Ints:
        """Where the placeholders stand, in the model's order of the features."""
        found = []
        for key, name in tower.placeholders.items():
            token, count = getattr(self.base.config, key), packed.counts.get(key, 0) if packed else 0
            found.append(np.flatnonzero((ids == token).cpu().numpy()))
            if len(found[-1]) != count:
                raise ValueError(
                    f"input_ids has {len(found[-1])} placeholders ({key} {token}), but {name} makes {count} features. "
                    "Pass the processor's whole output, and do not truncate inside a run of placeholders."
                )
        return np.concatenate(found)

    def _rotary_positions(self, arguments: Kwargs, tokens: Tensor) -> Tensor | None:
        """The model's own code, on the whole batch."""
        compute, mask = self.base.compute_3d_position_ids, arguments.get("feature_attention_mask")
        known = arguments | {"inputs_embeds": tokens, "audio_feature_lengths": None if mask is None else mask.sum(1)}
        has_media = any(name in arguments for name in ("pixel_values", "pixel_values_videos", "input_features"))
        if has_media and not marks_only_padding(arguments.get("attention_mask")):
            raise ValueError(
                "Multimodal rotary positions cannot be read from a 4-D attention_mask. Pass position_ids too."
            )
        positions: Tensor | None = compute(**{name: known.get(name) for name in inspect.signature(compute).parameters})
        return positions


def install_deepstack(decoder: nn.Module) -> None:
    if hasattr(decoder, ADD_DEEPSTACK):
        override_forward(decoder, _add_local_features, ADD_DEEPSTACK)


def _add_local_features(original: Forward, hidden: Tensor, where: Tensor, features: Tensor) -> object:
    """DeepStack adds a feature to each placeholder, and so mixes no tokens. A split tower gives this rank's own."""
    ctx = current_context([hidden])
    if not isinstance(ctx, HFContext) or split_dim(hidden) != 1:
        return original(hidden, where, features)
    if where is not ctx.stacks.extras.get("visual_pos_masks"):
        flags = to_whole(where).reshape(*hidden.shape[:2], -1)[..., 0]
        rows = ctx.local_tokens(flags.flatten().cumsum(0).view_as(flags) - 1)[ctx.local_tokens(flags)]
        where, features = ctx.local_tokens(to_whole(where)), to_local(ctx, [features], [None])[0][rows]
    return from_local(ctx, original(ctx.local(hidden, 1, ctx.last), where, features), 1, ctx.placement(ctx.last))


def _placeholders(ctx: HFContext, text: TextInputs, placed: Features, embeddings: Tensor) -> Tensor:
    """[rows, this rank's tokens]."""
    whole = np.zeros(text.real.shape, dtype=bool)
    whole.flat[placed.placeholder_idx] = True
    return ctx.local_tokens(torch.from_numpy(whole)).to(embeddings.device)
