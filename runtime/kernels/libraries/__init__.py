"""Libraries to which a Triton program leaves the tiles that they run faster: FlashAttention and cuDNN."""

from runtime.kernels.base import Traits
from runtime.kernels.libraries import base, cudnn, flash
from runtime.kernels.libraries.base import Library


def candidates(traits: Traits) -> list[Library]:
    """The libraries that are installed and can take a layer, the likeliest to win first."""
    if traits.dtype not in base.DTYPES or traits.head_dim % 8 or traits.value_dim % 8:
        return []
    if traits.dropout or traits.mask or traits.deterministic:
        return []
    kinds = (flash.Flash3, cudnn.Cudnn, cudnn.VarlenCudnn, flash.Flash2, flash.Flash4)
    return [library for kind in kinds if (library := kind.find(traits)) is not None]
