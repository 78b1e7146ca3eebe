"""Each feature of attention as a case, and random combinations of them."""

from dataclasses import replace

from hypothesis import strategies as st

from tests.support.attention_cases import Case
from tests.support.grids import LAYOUTS, STRATEGIES

FEATURES = {
    "sinks": {"sinks": True, "window": 4},
    "dense bias": {"bias": "dense"},
    "fixed bias": {"bias": "fixed"},
    "bias module": {"bias": "module"},
    "planned mask": {"general": "bind", "mask": "general"},
    "planned mask for each row": {"general": "bind", "seed": 1},
    "unplanned mask": {"general": "attention", "mask": "general"},
    "chunks": {"chunk": 6},
    "prefix": {"mask": "prefix_lm", "prefix": 5},
    "two-sided window": {"mask": "full", "window": 3},
    "softcap and scale": {"softcap": 2.0, "scale": 1.5},
    "smaller value dim": {"head_dim": 24, "value_dim": 16},
    "larger value dim": {"value_dim": 12},
    "cross-attention": {"mask": "full", "kv_rows": ((3, 7), (10,))},
    "kept result": {"keep": True, "sinks": True},
}


@st.composite
def cases(draw):
    def maybe(values):
        return draw(st.none() | values)

    def rows(counts):
        return tuple(tuple(draw(st.integers(1, 14)) for _ in range(count)) for count in counts)

    cp = draw(st.sampled_from([2, 3, 4]))
    counts = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    kv_heads = draw(st.integers(1, 3))
    case = Case(
        cp=cp,
        strategy=draw(st.sampled_from(STRATEGIES)),
        layout=draw(st.sampled_from(LAYOUTS)),
        ulysses=maybe(st.sampled_from([d for d in (1, 2, 3, 4) if cp % d == 0])),
        rows=rows(counts),
        padding=draw(st.sampled_from(["left", "right"])),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=draw(st.integers(1, 8)),
        value_dim=draw(st.integers(1, 8)),
        general=maybe(st.sampled_from(["bind", "attention", "both"])),
        bias=maybe(st.sampled_from(["dense", "fixed", "module"])),
        sinks=draw(st.booleans()),
        softcap=maybe(st.just(1.5)),
        scale=maybe(st.just(0.7)),
        order=draw(st.sampled_from(["bhsd", "bshd", "sbhd", *["thd"] * (len(counts) == 1)])),
        keep=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )
    mask = draw(st.sampled_from(["causal", "full", "prefix_lm", "cross"]))
    if mask == "cross":
        return replace(case, mask="full", kv_rows=rows(counts), kv_layout=draw(st.sampled_from(LAYOUTS)))
    prefix = draw(st.integers(0, 8)) if mask == "prefix_lm" else None
    return replace(case, mask=mask, prefix=prefix, window=maybe(st.integers(1, 9)), chunk=maybe(st.integers(1, 9)))
