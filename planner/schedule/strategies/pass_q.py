"""Choose the bands whose queries travel to the keys, because that sends less than fetching the keys would."""

from dataclasses import replace

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import Ints, RangeTable, total_by
from planner.schedule.strategies.placed_layer import Layer


def split_pass_q(layer: Layer) -> tuple[Layer, Layer | None]:
    """The part of a layer that runs where the queries are, and the part, flipped, that runs where the keys are.

    Over both passes a travelling head costs the same either way: three times a key and a value, or three times a
    query and an output. The work moves with the queries, so they go only if that leaves the ranks about as even.
    """
    mask = layer.mask
    # In a square band or a tall one, a ring has at least as many queries to send as keys.
    wide = np.flatnonzero(mask.k1 - mask.k0 > mask.q1 - mask.q0)
    if not len(wide) or layer.rings.shape[1] == 1 or layer.latent:
        return layer, None
    numbered = replace(layer, mask=mask.select(wide)._replace(row=np.arange(len(wide))))
    here, there = numbered, numbered.flipped()
    saving = _band_traffic(here) - _band_traffic(there) * 17 // 16
    if saving.max() <= 0:
        return layer, None
    load = total_by(layer.work.rank, layer.work.pairs(), layer.ranks)
    passes_q = np.zeros(mask.size, dtype=bool)
    # A key that is not sent pays for at least one more pair, which decides where there is little work.
    spared = int(np.maximum(saving, 0).sum()) // int(np.diff(layer.keys.heads).sum())
    passes_q[wide[_affordable(saving, here.work, there.work, load, int(load.max()) * 51 // 50 + spared)]] = True
    kept, moved = replace(layer, mask=mask.select(~passes_q)), replace(layer, mask=mask.select(passes_q)).flipped()
    # Bands may share keys, which other bands then fetch all the same.
    return (kept, moved) if _traffic(kept) + _traffic(moved) < _traffic(layer) else (layer, None)


def _affordable(saving: Ints, here: Bands, there: Bands, load: Ints, most: int) -> Ints:
    """All bands that save traffic if they can move together. Otherwise, from the best down, those that can."""
    ranks = len(load)
    band, rank = np.concatenate([here.row, there.row]), np.concatenate([here.rank, there.rank])
    change = np.concatenate([-here.pairs(), there.pairs()])
    saving_bands = np.argsort(-saving, kind="stable")[: np.count_nonzero(saving > 0)]
    if (load + total_by(rank, change * (saving[band] > 0), ranks)).max() <= most:
        return saving_bands
    chosen = []
    for each in saving_bands[:ranks]:
        after = load + total_by(rank[band == each], change[band == each], ranks)
        if after.max() <= most:
            chosen.append(each)
            load = after
    return np.array(chosen, dtype=np.int64)


def _band_traffic(layer: Layer) -> Ints:
    """The (token, head) pairs that each band would fetch alone. `row` numbers the bands."""
    work, ranks = layer.work, layer.ranks
    needs = RangeTable.of(layer.mask.size * ranks, work.row * ranks + work.rank, work.k0, work.k1)
    band, rank = np.divmod(needs.row, ranks)
    held = layer.key_table.count_before(rank, needs.stop) - layer.key_table.count_before(rank, needs.start)
    return total_by(band, (needs.stop - needs.start - held) * np.diff(layer.keys.heads)[rank, 0], layer.mask.size)


def _traffic(layer: Layer) -> int:
    return int((layer.missing.sizes() * np.diff(layer.keys.heads)[:, 0]).sum())
