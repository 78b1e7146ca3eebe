"""Sizes that are not round, so that no result rests on a length that happens to fit a kernel's blocks.

BENCHMARK_SIZES is the seed of the draw, 0 by default. `round` gives the nominal sizes themselves.
"""

import os
import random


def near(nominal: int, multiple: int = 1) -> int:
    """An odd number of `multiple`s between 0.8 and 1.25 times `nominal`, the same in every process."""
    seed = os.environ.get("BENCHMARK_SIZES", "0")
    if seed == "round":
        return nominal
    size = nominal * 1.25 ** random.Random(f"{seed} {nominal}").uniform(-1, 1)
    return (int(size / multiple) | 1) * multiple


def tokens_near(nominal: int) -> int:
    """A length that torch's ring and DeepSpeed take too: two equal chunks for each rank."""
    return near(nominal, 2 * int(os.environ.get("WORLD_SIZE", 2)))
