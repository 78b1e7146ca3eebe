"""The steps of the layers that mix tokens without dense attention."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.reshard import all_to_all_step, gather_step
from planner.ir.ranges import Ints, total_by
from planner.ir.steps import Messages, Transfer
from planner.schedule.compression import Groups, groups, window_step
from planner.schedule.pieces import Halo, Pieces, States
from planner.spec.schema import ITEM_BYTES, Mixer


class MixerStep(NamedTuple):
    """width, item: the numbers for each token and head, and the bytes of one. rows: the copies, one for each row.

    returns: backward sends gradients of the same size the other way.
    """

    transfer: Transfer
    width: int
    item: int
    rows: int
    returns: bool = True

    def message_bytes(self, messages: Messages) -> Ints:
        return np.where(messages.sender == messages.receiver, 0, messages.cells() * self.rows * self.width * self.item)

    def sent_bytes(self, *, backward: bool = False) -> Ints:
        messages = self.transfer.messages()[0]
        senders = messages.receiver if backward else messages.sender
        sizes = self.message_bytes(messages) * (self.returns or not backward)
        return total_by(senders, sizes, len(self.transfer.source.heads))


def pieces_of(bound: BoundPlan, sequence: str, by_padding: bool = False) -> Pieces:
    return bound.derived(_pieces, sequence, by_padding)


def mixer_pieces(bound: BoundPlan, name: str) -> Pieces:
    """The groups of compressed attention skip padding, so there each row's padding matters."""
    mixer = bound.spec.mixers[name]
    return pieces_of(bound, str(mixer.sequence), mixer.kind == "compressed_attention")


def window_of(bound: BoundPlan, sequence: str, window: int) -> Transfer:
    return bound.derived(_window, sequence, window)


def groups_of(bound: BoundPlan, sequence: str, rate: int, width: int) -> Groups:
    return bound.derived(_groups, sequence, rate, width)


def halo_of(bound: BoundPlan, sequence: str, width: int) -> Halo:
    return bound.derived(_halo, sequence, width)


def states_of(bound: BoundPlan, sequence: str, final: bool = False) -> States:
    return bound.derived(_states, sequence, final)


def mixer_steps(bound: BoundPlan, name: str) -> list[MixerStep]:
    """The transfers of one layer's forward, in order."""
    return bound.derived(_steps, name)


def state_width(mixer: Mixer) -> int:
    """The numbers in a piece's map of states: a matrix or a factor for what enters, and what the piece adds."""
    heads, key_dim, value_dim = mixer.heads or 0, mixer.key_dim or 0, mixer.value_dim or 0
    return heads * (key_dim * (key_dim + value_dim) if mixer.kind == "delta_rule" else key_dim * value_dim + 1)


def _pieces(bound: BoundPlan, sequence: str, by_padding: bool) -> Pieces:
    return Pieces.of(bound.layout(sequence), bound.shape(sequence), by_padding=by_padding)


def _window(bound: BoundPlan, sequence: str, window: int) -> Transfer:
    return window_step(pieces_of(bound, sequence, True), window)


def _groups(bound: BoundPlan, sequence: str, rate: int, width: int) -> Groups:
    return groups(pieces_of(bound, sequence, True), bound.shape(sequence), rate, width)


def _halo(bound: BoundPlan, sequence: str, width: int) -> Halo:
    return pieces_of(bound, sequence).halo(width)


def _states(bound: BoundPlan, sequence: str, final: bool) -> States:
    return pieces_of(bound, sequence).states(final=final)


def _steps(bound: BoundPlan, name: str) -> list[MixerStep]:
    mixer = bound.spec.mixers[name]
    sequence, item, batch = str(mixer.sequence), ITEM_BYTES[bound.spec.dtype], bound.batch_rows()
    pieces, steps = mixer_pieces(bound, name), []
    rows = batch // pieces.rows
    if mixer.conv_width and mixer.conv_channels:
        steps.append(MixerStep(halo_of(bound, sequence, mixer.conv_width).fetch, mixer.conv_channels, item, rows))
    if mixer.kind in ("delta_rule", "mamba2"):
        steps.append(MixerStep(states_of(bound, sequence).fetch, state_width(mixer), max(item, 4), rows))
    if mixer.kind == "mamba":
        channels = mixer.heads or 0
        enter = all_to_all_step(bound, sequence, heads=channels, query_heads=channels)
        leave = enter.adjoint(f"all-to-all {sequence} back", enter.tensors, "copy")
        steps += [
            MixerStep(enter, 3, item, batch),
            MixerStep(gather_step(bound, sequence), 2 * (mixer.key_dim or 0), item, batch),
        ]
        steps.append(MixerStep(leave, 1, item, batch))
    if mixer.kind == "sparse_attention":
        if mixer.index_dim:
            steps.append(MixerStep(pieces.paths("fetch index keys", "index key"), mixer.index_dim, item, rows, False))
        latent = (mixer.latent_dim or 0) + (mixer.rope_dim or 0)
        steps.append(MixerStep(pieces.paths("fetch latents", "latent"), latent, item, rows))
    if mixer.kind == "compressed_attention":
        steps += _compression_steps(bound, mixer, item, rows)
    return steps


def _compression_steps(bound: BoundPlan, mixer: Mixer, item: int, rows: int) -> list[MixerStep]:
    sequence, dim = str(mixer.sequence), mixer.key_dim or 0
    window = MixerStep(window_of(bound, sequence, mixer.window or 1), dim, item, rows)
    if not (mixer.compress_rate and mixer.compress_width):
        return [window]
    found = groups_of(bound, sequence, mixer.compress_rate, mixer.compress_width)
    # A token has a value and a gate for each group that it is in.
    copies = 2 * mixer.compress_width // mixer.compress_rate
    steps = [MixerStep(found.halo, copies * dim, item, rows)]
    if mixer.index_dim:
        steps += [
            MixerStep(replace(found.halo, name="fetch index halo"), copies * mixer.index_dim, item, rows, False),
            MixerStep(replace(found.fetch, name="fetch pooled index keys"), mixer.index_dim, item, rows, False),
        ]
    return [*steps, window, MixerStep(found.fetch, dim, item, rows)]
