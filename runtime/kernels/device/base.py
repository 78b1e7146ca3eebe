"""What the CUDA and NPU kernels share: the loop over a step's calls, around the vendor's two ops."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.base.online_softmax import EMPTY_LSE
from runtime.kernels.accumulators import PartialResult
from runtime.kernels.base import Call, Gradients, Tile, Tiles, Traits
from runtime.kernels.device.dense_mask import DenseMask
from runtime.kernels.device.launches import Launch, Limits, Single, launches

# Kernels load 16 bytes at a time.
_ALIGNMENT = 16


class Operands(NamedTuple):
    """The inputs of one call, as [batch, tokens, heads, dim]. A pack has a batch of 1."""

    launch: Launch
    q: Tensor
    k: Tensor
    v: Tensor
    overlay: DenseMask | None
    scale: float
    dropout: float
    seed: int


class Merged(NamedTuple):
    """For the queries of one call, the result over all keys and its gradient. lse: [batch, tokens, heads]."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    wants_dbias: bool


class DeviceKernel(ABC):
    name: str

    @abstractmethod
    def refusal(self, traits: Traits, tile: Tile) -> str | None:
        """Why the kernel cannot take a tile, or None if it can."""

    @abstractmethod
    def limits(self, call: Call) -> Limits:
        """What one call can take."""

    @abstractmethod
    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        """The sizes to which the two dims are padded. Zeros change no score and no output."""

    @abstractmethod
    def attend(self, operands: Operands) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp as [batch, tokens, heads], and what backward needs to repeat the dropout."""

    @abstractmethod
    def attend_backward(self, operands: Operands, merged: Merged, random_state: Any) -> Sequence[Tensor]:
        """dq, dk and dv, and then the gradient of the bias if it is wanted."""

    def forward(self, call: Call, tiles: Tiles, result: PartialResult) -> None:
        with _seeded(call.seed, call.q.device) if call.scores.dropout else nullcontext():
            for number, operands in enumerate(self._operands(call, tiles)):
                out, lse, call.state[number] = self.attend(operands)
                queries, out, lse = operands.launch.queries, out[..., : call.v.shape[-1]], lse[..., None]
                if operands.overlay is not None:
                    queries.merge(
                        result, out, lse.masked_fill(operands.overlay.fully_masked.transpose(1, 2), -torch.inf)
                    )
                elif not (queries.in_order and result.start_with(out, lse)):
                    queries.merge(result, out, lse)

    def backward(self, call: Call, tiles: Tiles, gradients: Gradients) -> None:
        bias = call.scores.bias if call.scores.bias_is_learned else None
        for number, operands in enumerate(self._operands(call, tiles)):
            launch, width, dtype = operands.launch, operands.v.shape[-1], operands.v.dtype
            out, dout = (_fitted(launch.queries.read(t), width, dtype) for t in (gradients.out, gradients.dout))
            lse = launch.queries.read(gradients.lse)
            if operands.overlay is not None:
                lse = lse.masked_fill(operands.overlay.fully_masked.transpose(1, 2), EMPTY_LSE)
            merged = Merged(out, lse[..., 0], dout, bias is not None)
            parts = self.attend_backward(operands, merged, call.state[number])
            totals = ((launch.queries, gradients.dq), (launch.keys, gradients.dk), (launch.keys, gradients.dv))
            for (tokens, total), padded, tensor in zip(totals, parts, (call.q, call.k, call.v), strict=False):
                part = padded[..., : tensor.shape[-1]]
                if not (tokens.in_order and total.start_with(part)):
                    tokens.add(total, part)
            if bias is not None:
                assert isinstance(launch, Single), "a tile with a bias is never packed"
                if add := bias.with_gradient(call.index(launch.tile), gradients.dbias)[1]:
                    add(parts[3].to(lse.dtype))

    def _operands(self, call: Call, tiles: Tiles) -> Iterator[Operands]:
        """The same calls in the same order in forward and backward."""
        head_dim, value_dim = self.widths(call.q.shape[-1], call.v.shape[-1])
        limits = self.limits(call)
        planned = tiles.memo((limits, len(call.q)), lambda: launches(call, tiles.tiles, limits))
        for number, launch in enumerate(planned):
            overlay = DenseMask.of(call, launch.tile) if isinstance(launch, Single) and launch.masked else None
            dtype = call.q.dtype if overlay is None or overlay.bias is None else overlay.bias.dtype
            q = _fitted(launch.queries.read(call.q), head_dim, dtype)
            k = _fitted(launch.keys.read(call.k), head_dim, dtype)
            v = _fitted(launch.keys.read(call.v), value_dim, dtype)
            yield Operands(launch, q, k, v, overlay, call.scores.scale, call.scores.dropout, call.seed + number)


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _fitted(tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The tensor itself where a kernel can read it in place."""
    tensor = tensor.to(dtype)
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    steps = (int(tensor.storage_offset()), *tensor.stride()[:-1])
    aligned = tensor.stride(-1) == 1 and not any(step * tensor.itemsize % _ALIGNMENT for step in steps)
    return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The vendors' ops take no seed: they draw from the device's generator, which may be the same on all ranks."""
    generator = torch.default_generator
    if device.type not in ("cpu", "meta"):
        generator = torch.get_device_module(device).default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
