"""T5's relative position bias, a tile at a time."""

from functools import partial
from typing import Any

from torch import Tensor, nn


class BucketBias(nn.Module):
    """The first layer of a stack holds the table, and all its layers use it."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        owner = stack.block[0].layer[0].SelfAttention
        self.table = owner.relative_attention_bias
        self._bucket = partial(
            owner._relative_position_bucket,
            bidirectional=not owner.is_decoder,
            num_buckets=owner.relative_attention_num_buckets,
            max_distance=owner.relative_attention_max_distance,
        )

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        tile: Tensor = self.table(self._bucket(keys[None] - queries[:, None]))
        return tile.permute(2, 0, 1)
