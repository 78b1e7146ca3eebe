"""Attention over some of the keys, and how such partial results are joined."""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.base import npu_merge

# The log-sum-exp of a query that sees nothing, once it is final. Backward kernels would turn -inf into nan, while with
# this one every weight of the row is 0, and so is every gradient that comes of it.
EMPTY_LSE = 1e30


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are kept."""
    return torch.promote_types(dtype, torch.float32)


class Partial(NamedTuple):
    """out: [..., value_dim], normalised over the keys so far. lse: [..., 1], -inf where there were none."""

    out: Tensor
    lse: Tensor

    def part(self, *index: slice) -> "Partial":
        """A view, so that merging into it changes the whole."""
        return Partial(self.out[index], self.lse[index])

    def merge(self, out: Tensor, lse: Tensor) -> None:
        """Take in the result for further keys. `out` must be finite even where `lse` is -inf."""
        if npu_merge.takes(self.out, out):
            self.out.copy_(npu_merge.merged_output(self.out, self.lse, out, lse))
        else:
            # The share is nan where neither side has seen a key.
            share = torch.sigmoid(lse - self.lse).nan_to_num_(0.0)
            self.out.lerp_(out.to(self.out.dtype), share)
        self.lse.copy_(torch.logaddexp(self.lse, lse))
