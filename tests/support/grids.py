"""The strategies, layouts, masks and features that parity tests run over."""

STRATEGIES = ("ulysses", "ring", "hybrid", "allgather", "direct")
LAYOUTS = ("contiguous", "zigzag", "per_document", "balanced")
MASKS = {
    "causal": {"rows": ((29,), (29,))},
    "full": {"rows": ((29,),), "mask": "full"},
    "window": {"rows": ((29,),), "window": 5},
    "packed": {"rows": ((9, 1, 14, 5), (20, 9))},
    "packed full window": {"rows": ((9, 1, 19),), "mask": "full", "window": 4},
    "left padding": {"rows": ((29,), (7, 11)), "padding": "left"},
    "right padding": {"rows": ((3,), (29,)), "padding": "right", "mask": "full"},
}


def degree(strategy, cp):
    return 2 if strategy == "hybrid" and cp == 4 else None
