"""The predicted time of a mixer's layer, forward and backward, without its projections. No transfer is hidden."""

from typing import NamedTuple

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.mixers import mixer_pieces, mixer_steps
from planner.cost.machine import Floats, Machine, sum_by
from planner.ir.trees import ROOT
from planner.schedule.pieces import Pieces
from planner.spec.schema import Mixer

# Assumed: scans and gathered attention reach this share of the dense attention kernel's rate.
_RATE = 0.15
# The tokens in a chunk of a scan. A piece costs whole chunks.
_CHUNK = 64


class MixerPrice(NamedTuple):
    """flops, sent: of each rank."""

    seconds: float
    flops: Floats
    sent: Floats


def price_mixer(bound: BoundPlan, machine: Machine, name: str) -> MixerPrice:
    mixer = bound.spec.mixers[name]
    pieces = mixer_pieces(bound, name)
    flops = sum_by(pieces.rank, _flops(mixer, pieces), pieces.ranks) * (bound.batch_rows() // pieces.rows)
    rate = _RATE * 1e12 * machine.hardware.kernel.nearest(machine.dtype)[1].forward.tflops
    seconds, sent = float(flops.max()) / rate, np.zeros(pieces.ranks)
    for step in mixer_steps(bound, name):
        messages = step.transfer.messages()[0]
        sizes, away = step.message_bytes(messages).astype(np.float64), messages.sender != messages.receiver
        batched = not step.transfer.is_collective
        wire = machine.wire_seconds(messages.sender[away], messages.receiver[away], sizes[away], batched=batched)[0]
        seconds += float(wire.max()) * (1 + step.returns)
        sent += step.sent_bytes() + step.sent_bytes(backward=True)
    return MixerPrice(seconds, flops, sent)


def _flops(mixer: Mixer, pieces: Pieces) -> Floats:
    """For each piece. Backward is twice the forward, and an indexer has none."""
    tree, heads, key_dim, value_dim = pieces.tree, mixer.heads or 0, mixer.key_dim or 0, mixer.value_dim or 0
    tokens, continues = (tree.stop - tree.start).astype(np.float64), tree.parent != ROOT
    forward = 2 * tokens * (mixer.conv_width or 0) * (mixer.conv_channels or 0)
    chunked = np.ceil(tokens / _CHUNK) * _CHUNK * heads
    if mixer.kind == "delta_rule":
        # A piece that continues another also follows how its first state moves, in key_dim more columns.
        columns = value_dim + key_dim * continues
        forward += chunked * (6 * key_dim * columns + 2 * _CHUNK * (3 * key_dim + 2 * columns))
    if mixer.kind == "mamba2":
        forward += chunked * ((4 + 2 * continues) * key_dim * value_dim + 2 * _CHUNK * (key_dim + value_dim))
    if mixer.kind == "mamba":
        forward += 6 * tokens * heads * key_dim
    seen = tree.depth + tokens / 2
    if mixer.kind == "compressed_attention":
        in_window = np.minimum(seen, mixer.window or 0)
        seen = seen / (mixer.compress_rate or np.inf)
        forward += 4 * tokens * (in_window + np.minimum(seen, mixer.top_k or np.inf)) * heads * key_dim
    if mixer.kind == "sparse_attention":
        latent = 2 * (mixer.latent_dim or 0) + (mixer.rope_dim or 0)
        forward += 2 * tokens * np.minimum(seen, mixer.top_k or 0) * heads * latent
    flops: Floats = 3 * forward + 2 * tokens * seen * (mixer.index_heads or 0) * (mixer.index_dim or 0)
    return flops
