"""Draw the rows that `benchmarks.attention --save` wrote.

python -m benchmarks.plot rows.jsonl docs/attention.png
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.sizes import tokens_near

# Each bar is the fastest of these contenders.
BARS = {
    "seqplan": ("#1f5fa8", ["seqplan"]),
    "DeepSpeed Ulysses, best inner attention": ("#e69f00", ["Ulysses, best inner", "Ulysses, KV repeated"]),
    "DeepSpeed Ulysses, plain SDPA": ("#f3d9a4", ["Ulysses, SDPA"]),
    "torch's ring, faster rotation": ("#8a8f98", ["ring, all-gather", "ring, all-to-all"]),
}
HEIGHT = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--tokens", type=int, default=tokens_near(8192))
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.rows.read_text().splitlines()]
    shares = {(row["dtype"], row["case"]): row["shares"] for row in rows if row["tokens"] == options.tokens}
    if not shares:
        parser.error(f"{options.rows} has no row of {options.tokens} tokens")
    dtypes, cases = (list(dict.fromkeys(names)) for names in zip(*shares, strict=True))
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0], dtypes, strict=True):
        for index, (label, (colour, names)) in enumerate(BARS.items()):
            found = (shares.get((dtype, case), {}) for case in cases)
            best = [max((each[name] for name in names if name in each), default=[np.nan] * 3) for each in found]
            middle, low, high = np.transpose(best)
            spread = {"xerr": [middle - low, high - middle], "error_kw": {"linewidth": 0.8}}
            axes.barh(
                np.arange(len(cases)) + (index - 1.5) * HEIGHT, middle, HEIGHT, color=colour, label=label, **spread
            )
        axes.axvline(1, color="black", linewidth=0.6, linestyle=":")
        axes.set(title=f"{dtype}, {options.tokens:,} tokens", xlabel="share of ideal speed", xlim=(0, 1.2))
        axes.set(yticks=range(len(cases)), yticklabels=cases, ylim=(len(cases) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
