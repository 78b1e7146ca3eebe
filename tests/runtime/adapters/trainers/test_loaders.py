"""The replicas' batches together are the batches of one process, and a filler is known as one."""

import pytest
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from runtime.adapters.trainers.loaders import ReplicaBatches, ReplicaStream


class Numbers(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def steps_of(kind, count, size, replicas, index, drop_last):
    if kind == "stream":
        loader = DataLoader(Numbers(count), size, collate_fn=list, drop_last=drop_last)
        stream = ReplicaStream(loader, replicas, index, split_batches=False)
        return [(batch, stream.recent[-1]) for batch in stream]
    split = kind == "split"
    batches = ReplicaBatches(BatchSampler(range(count), size * replicas**split, drop_last), replicas, index, split)
    steps = [(batch, batches.last_sizes) for batch in batches]
    assert len(steps) == len(batches)
    return steps


@pytest.mark.parametrize("kind", ["dataset", "split", "stream"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_each_sample_counts_once_and_in_its_step(kind, drop_last):
    for count, size, replicas in ((c, s, r) for c in range(1, 14) for s in (1, 2, 3) for r in (2, 3)):
        dealt = [steps_of(kind, count, size, replicas, index, drop_last) for index in range(replicas)]
        joined = []
        for step in zip(*dealt, strict=True):
            assert all(0 < len(batch) <= size and sizes == step[0][1] for batch, sizes in step)
            joined.append([x for index, (batch, sizes) in enumerate(step) if not sizes or sizes[index] for x in batch])
        assert joined == list(BatchSampler(range(count), size * replicas, drop_last))
