"""Random valid specs, and a brute-force count of the pairs that their plans compute."""

import numpy as np
from hypothesis import strategies as st

from planner.ir.steps import Attend
from tests.support.grids import LAYOUTS, STRATEGIES
from tests.support.oracle import dense_mask
from tests.support.plans import small_spec


@st.composite
def problems(draw):
    cp = draw(st.integers(1, 9))
    rows = draw(st.lists(st.lists(st.integers(1, 15), min_size=1, max_size=4), min_size=1, max_size=3))
    mask = {
        "mask": draw(st.sampled_from(["causal", "full", "prefix_lm"])),
        "window": draw(st.none() | st.integers(1, 12)),
        "chunk": draw(st.none() | st.integers(1, 12)),
    }
    kv_heads = draw(st.integers(1, 3))
    spec = small_spec(
        cp,
        draw(st.sampled_from(["auto", *STRATEGIES])),
        draw(st.none() | st.sampled_from([d for d in range(1, cp + 1) if cp % d == 0])),
        mask | {"heads": kv_heads * draw(st.integers(1, 3)), "kv_heads": kv_heads},
        documents=rows,
        layout=draw(st.sampled_from(["auto", *LAYOUTS])),
        padding=draw(st.sampled_from(["left", "right"])),
        prefix=draw(st.integers(0, 9)) if mask["mask"] == "prefix_lm" else None,
    )
    text = spec["sequences"]["text"]
    return spec, dense_mask(rows, max(map(sum, rows)), padding=text["padding"], prefix=text["prefix"], **mask).numpy()


def times_computed(compiled, shape):
    """[rank, row, head, query, key], counted pair by pair from each rank's own rows."""
    counts = np.zeros((compiled.spec.topology.cp, *shape), dtype=int)
    for step in compiled.schedule("decoder").forward.steps:
        for rank in range(len(counts)) if isinstance(step, Attend) else ():
            for q0, q1, k0, k1, min_offset, max_offset, row, *_ in zip(*step.tiles(rank), strict=True):
                distance = np.arange(q0, q1)[:, None] - np.arange(k0, k1)
                rows, heads = slice(None) if row < 0 else row, slice(*step.queries.heads[rank])
                counts[rank, rows, heads, q0:q1, k0:k1] += (min_offset <= distance) & (distance <= max_offset)
    return counts
