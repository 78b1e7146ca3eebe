"""Shard a data loader's batches over the replicas, so that together they take the batches of one process.

accelerate fills a short last batch with samples from the first. Here its samples are spread evenly instead. Only a
replica for which none is left gets a filler, since every replica must take part in every step:

    5 samples, 2 replicas, batches of 2     replica 0:  [0 1] [4]
                                            replica 1:  [2 3] [4] <- a filler; the sizes are (1, 0)
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from runtime.base.trees import tensors_in

Sizes = tuple[int, ...] | None
"""How many samples of its own each replica has in a step. None where all have a full batch."""

_SIZES = "_seqplan_sizes"
_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
)


def _spread(samples: Sequence[object], replicas: int) -> list[Sequence[object]]:
    size, larger = divmod(len(samples), replicas)
    starts = [index * size + min(index, larger) for index in range(replicas + 1)]
    return [samples[starts[index] : starts[index + 1]] for index in range(replicas)]


class ReplicaBatches(BatchSamplerShard):  # type: ignore[misc]
    """Takes the place of accelerate's batch sampler. last_sizes: those of the epoch's last step."""

    last_sizes: Sizes = None

    def __iter__(self) -> Iterator[Sequence[object]]:
        self.last_sizes, batches, replicas = None, iter(self.batch_sampler), self.num_processes
        taken = 1 if self.split_batches else replicas
        # Another sampler may have chosen which samples go together.
        may_regroup = self.split_batches or type(self.batch_sampler) is BatchSampler
        while step := list(islice(batches, taken)):
            is_short = len(step) < taken or (may_regroup and len(step[-1]) < self.batch_size)
            if is_short and self.drop_last:
                return
            if may_regroup:
                parts = _spread([sample for batch in step for sample in batch], replicas)
            else:
                parts = step + [[]] * (replicas - len(step))
            if is_short:
                self.last_sizes = tuple(map(len, parts))
            yield parts[self.process_index] or parts[0]


@dataclass
class _CollateShare:
    """Runs in a worker. full: how many samples all replicas take in a step."""

    collate: Callable[[Any], Any]
    replicas: int
    index: int
    full: int
    is_batched: bool

    def __call__(self, samples: list[object]) -> tuple[object, Sizes]:
        parts = _spread(samples, self.replicas)
        own = parts[self.index] or parts[0]
        sizes = None if len(samples) == self.full else tuple(map(len, parts))
        return self.collate(own if self.is_batched else own[0]), sizes


class ReplicaStream(IterableDataset[object]):
    """One replica's batches of a stream. Every rank reads all samples, and collates only its own.

    recent: the sizes of the last two steps that were read. samples: how many all replicas have had in this epoch.
    """

    def __init__(self, loader: DataLoader[object], replicas: int, index: int, *, split_batches: bool) -> None:
        self.dataset, self.batch_size = loader.dataset, loader.batch_size or 1
        self.num_processes, self.recent = replicas, deque[Sizes](maxlen=2)
        self.samples = 0
        self._full = full = self.batch_size * (1 if split_batches else replicas)
        collate = _CollateShare(loader.collate_fn, replicas, index, full, loader.batch_size is not None)
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        self._loader = DataLoader(self.dataset, full, collate_fn=collate, drop_last=loader.drop_last, **options)

    def __iter__(self) -> Iterator[object]:
        self.samples = 0
        for batch, sizes in self._loader:
            self.samples += sum(sizes) if sizes else self._full
            self.recent.append(sizes)
            yield batch

    def __len__(self) -> int:
        """Steps. As for the loader, it is a TypeError if the stream has no length."""
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


def unchanged(batch: object) -> object:
    return batch


def replica_source(loader: Any) -> ReplicaBatches | ReplicaStream | None:
    if isinstance(getattr(loader, "dataset", None), ReplicaStream):
        return loader.dataset  # type: ignore[no-any-return]
    for sampler in (getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)):
        while sampler is not None and not isinstance(sampler, ReplicaBatches):
            sampler = getattr(sampler, "batch_sampler", None)
        if sampler is not None:
            return sampler
    return None


def current_sizes(loader: Any) -> Sizes:
    """Those of the step that one of accelerate's loaders has yielded last. It reads one step ahead."""
    source = replica_source(loader)
    if isinstance(source, ReplicaStream):
        return source.recent[-1 if loader.end_of_dataloader else -2]
    return source.last_sizes if source is not None and loader.end_of_dataloader else None


class NotesSizes:
    """Mixed into accelerate's loader. A loop may read ahead, so the batch that runs need not be the last one."""

    def __iter__(self) -> Iterator[object]:
        known = vars(self)[_SIZES] = WeakIdKeyDictionary()
        for batch in super().__iter__():  # type: ignore[misc]
            for x in tensors_in(dict(batch) if isinstance(batch, Mapping) else batch):
                known[x] = current_sizes(self)
            yield batch


def sizes_of(loaders: Sequence[object], active: object, inputs: object) -> Sizes:
    """Those of the batch that some inputs come from. Inputs that were made from one count as the last one's."""
    tables = [vars(loader).get(_SIZES, {}) for loader in loaders]
    noted = (table[x] for x in tensors_in(inputs) for table in tables if table and x in table)
    return next(noted, current_sizes(active))
