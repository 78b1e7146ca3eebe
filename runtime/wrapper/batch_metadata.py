"""Read the documents, padding, positions and targets of a whole batch of text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from planner.backend import Ints, Row, Shape, documents_between
from runtime.base.patching import Kwargs
from runtime.base.readback import read_back, to_device
from runtime.base.torch_internals import parameters_in

Flags = NDArray[np.bool_]
Runs = tuple[tuple[int, int], ...]

# Arguments that only describe the batch. They are used up here, and the model never sees them.
PACKING_KWARGS = ("attention_mask", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def host_batch(arguments: Mapping[str, object]) -> dict[str, Any]:
    """The arguments, with host copies of the ids, labels, positions, masks and counts.

    This is a step's only read of the device, and there is none where those are on the host already. Give the result
    to `agreement`, `TextInputs` and the loss, and give the model that of `device_batch`.
    """
    return {**arguments, **read_back({name: x for name, x in arguments.items() if _describes_batch(name, x)})}


def batch_device(model: nn.Module, arguments: Mapping[str, object]) -> torch.device:
    """Where the model computes. Its weights alone do not tell, since they may be offloaded to the host."""
    given = next((x.device for x in arguments.values() if isinstance(x, Tensor) and not x.is_cpu), None)
    return given or next((x.device for x in parameters_in(model) if not x.is_cpu), torch.device("cpu"))


def device_batch(arguments: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The arguments, with those ids, positions and masks uploaded that are on the host."""
    on_host = {name: x for name, x in arguments.items() if _describes_batch(name, x) and x.device.type == "cpu"}
    return {**arguments, **{name: to_device(x, device) for name, x in on_host.items()}}


def _describes_batch(name: str, value: object) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    is_integer = not (value.is_floating_point() or value.is_complex())
    return is_integer or name.endswith(("attention_mask", "num_items_in_batch"))


@dataclass(frozen=True)
class TextInputs:
    """The documents, padding and positions of a whole batch.

    real: [rows, tokens], False at padding. starts: True where a document begins, except a row's first.
    general_mask: a 4-D attention mask. As in transformers, it then decides alone what each token sees.
    blocks: for each row, the runs of tokens that see each other both ways. Empty where no row has any.
    """

    real: Flags
    starts: Flags
    position_ids: Tensor
    general_mask: Tensor | None
    blocks: tuple[Runs, ...] = ()
    computed: Flags | None = None
    """The padding whose results are read. No token sees it, but its own queries are computed."""

    @classmethod
    def read(cls, arguments: Kwargs, tokens: Tensor, *, has_dense_mask: bool = False) -> "TextInputs":
        """arguments: from `host_batch`, or else each is read. tokens: the ids or embeddings, [rows, tokens, ...].

        has_dense_mask: one that is not among the arguments says who sees whom, so positions mark no documents.
        """
        size = (tokens.shape[0], tokens.shape[1])
        mask, position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
        general = _general_mask(mask, size[1]) if isinstance(mask, Tensor) and mask.ndim == 4 else None
        real = _real(mask if general is None else None, size)
        starts = _listed_starts(arguments, size)
        if general is None and mask is not None and mask.dtype != torch.bool:
            # Some collators number the documents in the mask, from 1.
            starts |= _changes(mask.cpu().long().numpy(), real)
        if position_ids is None:
            position_ids = to_device(positions_in_documents(starts), tokens.device)
        else:
            check_shape("position_ids", position_ids, size, shared_rows=True)
            if general is None and not has_dense_mask:
                positions = np.broadcast_to(position_ids.cpu().numpy(), size)
                restarts = _restarts(positions, real)
                # Under a mask transformers takes positions as they are. So must we, unless they are those of a pack.
                if mask is None or not restarts.any() or (positions[restarts] == positions[real].min()).all():
                    starts |= restarts
        return cls(real, starts, position_ids, general)

    @classmethod
    def of_row(cls, row: Row, position_ids: Tensor) -> "TextInputs":
        starts = np.zeros((1, sum(row.documents)), dtype=bool)
        starts[0, np.cumsum(row.documents)[:-1]] = True
        return cls(row.real_tokens()[None], starts, position_ids, None)

    def documents(self) -> list[Ints]:
        """The real tokens of each document that has any, counted through the rows."""
        starts = self.starts.copy()
        starts[:, 0] = True
        real = np.flatnonzero(self.real)
        return [tokens for tokens in np.split(real, real.searchsorted(np.flatnonzero(starts))) if len(tokens)]

    def mask(self, device: torch.device) -> Tensor:
        """[rows, tokens], False at the padding."""
        if self.real.all():
            return torch.ones(1, 1, dtype=torch.bool, device=device).expand(self.real.shape)
        return to_device(torch.from_numpy(self.real), device)

    def shape(self) -> Shape:
        rows, computed = [], np.zeros_like(self.real) if self.computed is None else self.computed
        for index, (real, starts) in enumerate(zip(self.real, self.starts, strict=True)):
            documents = tuple(np.diff([0, *np.flatnonzero(starts), len(real)]).tolist())
            padding, unseen = runs_of(~real & ~computed[index]), runs_of(computed[index])
            rows.append(Row(documents, padding, unseen=unseen, blocks=self.blocks[index] if self.blocks else ()))
        return Shape.of_rows(rows)

    def targets(self, arguments: Kwargs, *, shift: bool, ignore_index: int, classes: int) -> Tensor | None:
        """What each position predicts. With `shift`, a document's last predicts nothing."""
        name = "shift_labels" if "shift_labels" in arguments else "labels"
        if name not in arguments:
            return None
        labels = arguments[name]
        check_shape(name, labels, self.real.shape)
        if labels.is_floating_point():
            raise ValueError(f"{name} is {labels.dtype}. Pass token ids.")
        targets: Tensor = labels.long()
        silent = np.zeros_like(self.real)
        if shift:
            targets = targets if name == "shift_labels" else F.pad(targets[:, 1:], (0, 1), value=ignore_index)
            silent[:, :-1] |= self.starts[:, 1:]
        targets = targets.masked_fill(torch.from_numpy(silent).to(targets.device), ignore_index)
        table = "the vocabulary" if shift else "the list of classes"
        check_range(name, targets[targets != ignore_index], classes, table)
        return targets


def positions_in_documents(starts: Flags, counted: Flags | None = None) -> Tensor:
    """How far each token is from the start of its document, on the host. counted: the tokens that count, or all."""
    counted = np.ones_like(starts) if counted is None else counted
    count = counted.cumsum(1)
    return torch.from_numpy(np.maximum(count - 1 - np.maximum.accumulate((count - counted) * starts, axis=1), 0))


def runs_of(flags: Flags) -> Runs:
    """The [start, stop) of each run of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return tuple((start, stop) for start, stop in edges.tolist())


def check_shape(name: str, tensor: object, size: tuple[int, ...], *, shared_rows: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is {type(tensor).__name__}. Pass a tensor of shape {list(size)}.")
    if tensor.shape != size and not (shared_rows and tensor.shape == (1, *size[1:])):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but the batch is {list(size)}. Pass all of it, unsharded."
        )


def check_range(name: str, indices: Tensor, count: int, table: str) -> None:
    """A lookup past the end of a table would fail only on the rank that holds the token."""
    out_of_range = indices[(indices < 0) | (indices >= count)]
    if len(out_of_range):
        raise ValueError(f"{name} holds {int(out_of_range[0])}, but {table} runs from 0 to {count - 1}.")


def _real(mask: Tensor | None, size: tuple[int, int]) -> Flags:
    if mask is None:
        return np.ones(size, dtype=bool)
    check_shape("attention_mask", mask, size)
    if ((mask < 0) | (mask != mask.long())).any():
        raise ValueError("attention_mask holds values other than 0 and 1, which are no numbers of documents either.")
    real: Flags = mask.bool().cpu().numpy()
    return real


def _general_mask(mask: Tensor, length: int) -> Tensor:
    if mask.shape[2:] == (length, length + 1):  # transformers 4 builds a spare column, which attention drops.
        mask = mask[..., :length]
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    # Anything this low leaves a weight of exactly 0.
    if not mask.is_floating_point() or mask.requires_grad or not (visible | (mask <= -9984)).all():
        raise ValueError("A 4-D attention_mask must be bool, or hold only 0 and -inf (or the dtype's minimum).")
    return visible


def _restarts(positions: NDArray[np.int64], real: Flags) -> Flags:
    """A document begins at a real token whose position is not above that of the real token before it."""
    starts = np.zeros(real.shape, dtype=bool)
    for row in range(len(real)):
        tokens = np.flatnonzero(real[row])
        starts[row, tokens[1:][np.diff(positions[row, tokens]) <= 0]] = True
    return starts


def _changes(numbers: NDArray[np.int64], real: Flags) -> Flags:
    """A document begins at a real token whose number is not that of the real token before it."""
    return _restarts(-numbers, real) ^ _restarts(numbers, real) if numbers.max() > 1 else np.zeros_like(real)


def _listed_starts(arguments: Kwargs, size: tuple[int, int]) -> Flags:
    starts = np.zeros(size, dtype=bool)
    listed = {documents_between(arguments[n], (n,)) for n in ("cu_seq_lens_q", "cu_seq_lens_k") if n in arguments}
    if len(listed) > 1:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k differ. In self-attention they must be equal.")
    for documents in listed:
        ends = np.cumsum(documents)
        if ends[-1] != starts.size or not np.isin(np.arange(1, size[0]) * size[1], ends).all():
            raise ValueError(
                f"cu_seq_lens_q ends at {ends[-1]}, and the batch is {size[0]} x {size[1]} tokens. "
                "It must count them all, row after row, with a boundary at the end of each row."
            )
        starts.flat[ends[:-1]] = True
    if "seq_idx" in arguments:
        check_shape("seq_idx", arguments["seq_idx"], size)
        starts[:, 1:] |= np.diff(arguments["seq_idx"].cpu().numpy(), axis=1) != 0
    starts[:, 0] = False
    return starts
