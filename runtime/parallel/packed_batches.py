"""A batch sampler that packs documents, and gives the replicas of a step equal work."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from planner import Plan
from planner.backend import Ints, Packer, compiled_of, document_costs, expand, ints, values
from runtime.comm.mesh import parallel_dims_of

Key = int | tuple[int, slice]
"""A document's index, with the tokens to take where it has been cut."""


def packed_batches(
    plan: Plan,
    lengths: Sequence[int] | Tensor,
    tokens: int,
    *,
    seed: int = 0,
    cut: bool = False,
    drop_last: bool = False,
) -> "PackedBatches":
    """Pack a dataset's documents into rows, so that the replicas of each step are predicted to take equally long.

    Each document comes once in an epoch. The ranks of a replica get the same rows. Give all ranks the same arguments.
    Collective only if it is the call that starts the process groups.

    Args:
        plan: It gives the replicas, and the layers whose work is evened out. Without any, causal attention is assumed.
        lengths: The tokens of each document of the dataset.
        tokens: The most tokens in a row.
        seed: With the epoch, it decides the rows and their order.
        cut: Cut a longer document into pieces of `tokens`, which do not see each other. A piece comes as
            `(index, slice)`, which `loader` understands.
        drop_last: Where there are too few documents to give each replica a row in one more step, leave those out.

    Returns:
        A batch sampler whose batches are lists of indices, one list for each row. It has `set_epoch`, `state_dict` and
        `load_state_dict`. `loader(dataset)` makes a DataLoader of packed rows, and `attach(trainer)` feeds a Trainer.

    Raises:
        ValueError: A document is too long, and `cut` is off. Or a replica would get no row, and `drop_last` is off.

    Example:
        >>> batches = runtime.packed_batches(plan, [len(sample["input_ids"]) for sample in dataset], 65536)
        >>> for batch in batches.loader(dataset):
        ...     model(**batch).loss.backward()
    """
    compiled = compiled_of(plan).at_home()
    parallel_dims = parallel_dims_of(compiled)
    sizes, tokens, seed = _read_lengths(lengths), _read_number("tokens", tokens, 1), _read_number("seed", seed, 0)
    if not cut and len(long := np.flatnonzero(sizes > tokens)):
        raise ValueError(
            f"Document {long[0]} has {sizes[long[0]]:,} tokens, more than the {tokens:,} of a row"
            f"{f', and so do {len(long) - 1:,} more' * (len(long) > 1)}. Raise tokens, or pass cut=True."
        )
    document, number = expand(np.zeros_like(sizes), -(-sizes // tokens))
    start = number * tokens
    pieces = np.minimum(sizes[document] - start, tokens)
    packer = Packer(pieces, document_costs(compiled.spec, pieces), tokens=tokens, replicas=parallel_dims.dp)
    if len(pieces) < packer.steps * parallel_dims.dp and not (drop_last and len(pieces) >= parallel_dims.dp):
        mend = "Pass drop_last=True, or add documents" if len(pieces) >= parallel_dims.dp else "Add documents"
        raise ValueError(f"{len(pieces):,} documents cannot give each of {parallel_dims.dp} replicas a row. {mend}.")
    steps, is_cut = min(packer.steps, len(pieces) // parallel_dims.dp), (sizes > tokens)[document]
    keys: list[Key] = document.tolist()
    for index in np.flatnonzero(is_cut).tolist():
        keys[index] = (int(document[index]), slice(int(start[index]), int(start[index] + pieces[index])))
    return PackedBatches(packer, keys, sizes, steps=steps, replica=parallel_dims.dp_index, seed=seed)


class PackedBatches(Sampler[list[Key]]):
    """One replica's rows. `runtime.packed_batches` makes it."""

    def __init__(self, packer: Packer, keys: list[Key], lengths: Ints, *, steps: int, replica: int, seed: int) -> None:
        self._packer, self._keys, self._lengths = packer, keys, lengths
        self._steps, self._replica, self._seed = steps, replica, seed
        self._epoch = self._first = self._next = 0

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[Key]]:
        steps = [step for step in self._packer.epoch((self._seed, self._epoch)) if all(step)]
        self._next, self._first = self._first, 0
        for step in steps[self._next :]:
            self._next += 1
            yield [self._keys[piece] for piece in step[self._replica]]

    def set_epoch(self, epoch: int) -> None:
        """Choose the rows of the next pass, as for a `DistributedSampler`."""
        if epoch != self._epoch:
            self._epoch, self._first, self._next = _read_number("epoch", epoch, 0), 0, 0

    def state_dict(self) -> dict[str, int]:
        """The epoch, and the rows that were handed out in it. A DataLoader with workers asks for some ahead."""
        return {"epoch": self._epoch, "step": self._next}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on after that many rows of that epoch."""
        self._epoch = _read_number("epoch", state["epoch"], 0)
        self._first = self._next = _read_number("step", state["step"], 0, most=self._steps)

    def loader(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        """A DataLoader of `input_ids`, `labels` and `position_ids`, each [1, tokens].

        dataset: each sample has `input_ids`, and may have `labels`. options: those of a DataLoader.
        """
        if len(dataset) != len(self._lengths):
            raise ValueError(f"The dataset has {len(dataset):,} samples, but lengths had {len(self._lengths):,}.")
        options.setdefault("collate_fn", _pack)
        return _Loader(_Documents(dataset, self._lengths), batch_sampler=self, **options)

    def attach(self, trainer: Any) -> None:
        """Make a transformers Trainer train on these rows of its `train_dataset`, in place of its own batches."""
        arguments = trainer.args
        if arguments.per_device_train_batch_size != 1:
            raise ValueError("A step takes one packed row. Set per_device_train_batch_size=1.")
        options = {"num_workers": arguments.dataloader_num_workers, "pin_memory": arguments.dataloader_pin_memory}
        loader = self.loader(trainer.train_dataset, **options)
        trainer.get_train_dataloader = lambda: loader


class _Loader(DataLoader[Any]):
    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)  # type: ignore[union-attr]


class _Documents(Dataset[dict[str, Any]]):
    def __init__(self, dataset: Any, lengths: Ints) -> None:
        self._dataset, self._lengths = dataset, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, key: Key) -> dict[str, Any]:
        index, tokens = key if isinstance(key, tuple) else (key, slice(None))
        sample, length = self._dataset[index], self._lengths[index]
        if len(sample["input_ids"]) != length:
            raise ValueError(f"Document {index} has {len(sample['input_ids']):,} tokens, but lengths says {length:,}.")
        by_token = {name for name, value in sample.items() if np.ndim(value) and len(value) == length}
        return {name: value[tokens] if name in by_token else value for name, value in sample.items()}


def _pack(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    for name in {name for sample in samples for name in sample if name.endswith(("_mask", "_masks"))}:
        if not all(np.all(np.asarray(sample.get(name, 1))) for sample in samples):
            raise ValueError(f"The samples' {name} hides tokens. Put -100 in their labels, or pass collate_fn=.")
    ids = [torch.as_tensor(sample["input_ids"]) for sample in samples]
    labels = torch.cat([torch.as_tensor(sample.get("labels", sample["input_ids"])) for sample in samples])
    positions = torch.cat([torch.arange(len(each)) for each in ids])
    row = {"input_ids": torch.cat(ids), "labels": labels.masked_fill(positions == 0, -100), "position_ids": positions}
    return {name: tensor[None].long() for name, tensor in row.items()}


def _read_lengths(lengths: Any) -> Ints:
    sizes = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    if sizes.ndim != 1 or not len(sizes) or sizes.dtype.kind not in "iu":
        raise ValueError("lengths must be a list of whole numbers, one for each document.")
    if sizes.min() < 1:
        raise ValueError(
            f"Document {sizes.argmin()} has {sizes.min()} tokens. Take empty documents out of the dataset."
        )
    return ints(sizes)


def _read_number(label: str, value: Any, least: int, most: int = 1 << 62) -> int:
    try:
        return values.whole(least, most)(value)
    except ValueError as error:
        raise ValueError(f"{label} {error}") from None
