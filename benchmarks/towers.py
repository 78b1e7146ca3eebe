"""How evenly a vision tower's work falls on 8 ranks, with one large image among many small ones.

    python -m benchmarks.towers

The figures are counts from the plan, not timings. The tower has Qwen2-VL's sizes. The large image has about
128 x 128 patches, and each of 60 small ones has from 8 to 40 a side. Each figure is the worst of ten such batches.
"""

import numpy as np

import planner
from benchmarks.sizes import near
from planner.cost.counts import imbalance
from planner.ir.ranges import RangeTable, ints, total_by
from planner.layouts.by_document import PAIRS_A_WIDTH
from planner.plan import compiled_of

RANKS, LARGE, SMALL = 8, near(128, 2) ** 2, 60
TOWER = {"sequence": "vision", "mask": "full", "layers": 32, "heads": 16, "head_dim": 80}
WIDTH = 16 * 80
COLUMNS = ("work", "attention pairs", "tokens", "images split", "most keys fetched")


def images(seed: int) -> list[int]:
    generator = np.random.default_rng(seed)
    sizes: list[int] = (2 * generator.integers(4, 21, (SMALL, 2))).prod(axis=1).tolist()
    sizes.insert(int(generator.integers(SMALL)), LARGE)
    return sizes


def planned(sizes: list[int], **keys: object) -> RangeTable:
    sequences = {"text": {}, "vision": {"documents": sizes, **keys}}
    spec = {"topology": {"cp": RANKS, "strategy": "direct"}, "sequences": sequences, "attention": {"vision": TOWER}}
    return compiled_of(planner.compile(spec)).layout("vision")


def by_count(sizes: list[int]) -> RangeTable:
    ends = np.cumsum(sizes)
    return RangeTable.of(RANKS, np.arange(len(sizes)) * RANKS // len(sizes), ends - sizes, ends)


def layouts(sizes: list[int]) -> dict[str, RangeTable]:
    return {
        "balanced": planned(sizes, layout="balanced"),
        "each image split (per_document)": planned(sizes, layout="per_document"),
        "one packed run (contiguous)": planned(sizes, layout="contiguous"),
        "whole images by work (cp: 1)": planned(sizes, cp=1),
        "whole images by count": by_count(sizes),
    }


def figures(sizes: list[int], layout: RangeTable) -> dict[str, float]:
    """The first three are max / mean. Work adds the projections and the MLP to attention."""
    image = np.repeat(np.arange(len(sizes)), sizes)
    held = np.stack([np.bincount(image[layout.positions(rank)], minlength=len(sizes)) for rank in range(RANKS)])
    pairs, tokens = held @ ints(sizes), total_by(layout.row, layout.stop - layout.start, RANKS)
    evenness = [imbalance(amounts.tolist()) for amounts in (pairs + PAIRS_A_WIDTH * WIDTH * tokens, pairs, tokens)]
    fetched = (held > 0) @ ints(sizes) - tokens
    return dict(zip(COLUMNS, (*evenness, int(((held > 0).sum(0) > 1).sum()), int(fetched.max())), strict=True))


def main() -> None:
    found = [
        {name: figures(sizes, layout) for name, layout in layouts(sizes).items()} for sizes in map(images, range(10))
    ]
    print(f"| Layout | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for name in found[0]:
        worst = (max(batch[name][column] for batch in found) for column in COLUMNS)
        print(f"| {name} | {' | '.join(f'{x:,}' if isinstance(x, int) else f'{x:.3f}' for x in worst)} |")


if __name__ == "__main__":
    main()
