"""What the tests of other libraries' trainers share: their environment, their data and the comparison."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState

from tests.support.models import VOCABULARY, token_ids, whole
from tests.support.stack import swept


@contextmanager
def launched():
    """The variables of torchrun on a pool's rank. accelerate keeps its state for the whole process."""
    variables = {}
    if dist.is_initialized():
        variables = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank())) | {"MASTER_ADDR": "127.0.0.1"}
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size()))
    try:
        with patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def samples(count, seed):
    rows = token_ids(count, 12, seed)
    return [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < n % 9, -100)} for n, ids in enumerate(rows)]


CP, DP_CP = {"cp": 2}, {"dp": 2, "cp": 2}
BOTH_IN_THE_SWEEP = [swept(CP), swept(DP_CP)]


def size_of(topology):
    return topology.get("dp", 1) * topology["cp"] * topology.get("tp", 1)


def weights_of(model):
    return {name: whole(x).detach().clone() for name, x in model.named_parameters()}


def assert_same_run(found, expected, start=None):
    """Each run is (logs, weights, attended pairs). start: the weights before it, which must have moved."""
    logs, weights, _ = expected
    assert logs
    for own_logs, own_weights, _ in found:
        assert [key for key, _ in own_logs] == [key for key, _ in logs]
        pairs = zip(own_logs, logs, strict=True)
        wrong = [(key, x, want) for (key, x), (_, want) in pairs if x != pytest.approx(want, rel=2e-4, abs=2e-6)]
        assert not wrong, wrong
        assert own_weights.keys() == weights.keys()
        for name, want in weights.items():
            # A weight whose gradient is 0 in exact arithmetic, as a key bias is, holds only rounding errors.
            scale = min(max(float(want.abs().max()), 1e-3), 1)
            torch.testing.assert_close(own_weights[name], want, rtol=1e-4, atol=1e-4 * scale, msg=name)
    if start is not None:
        assert max(float((weights[name] - x).abs().max()) for name, x in start.items()) > 1e-2
    pairs = [each[2] for each in found]
    assert 0 < max(pairs) < 1.5 * sum(pairs) / len(pairs)


def word_tokenizer():
    """The words w3 to w60 have the ids 3 to 60."""
    words = {"<pad>": 0, "<unk>": 1, "<eos>": 2} | {f"w{index}": index for index in range(3, VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def texts(count, seed, longest=12):
    """Of unequal lengths. Each begins with a space, so that two can be joined."""
    rows = token_ids(count, longest, seed).tolist()
    return ["".join(f" w{word}" for word in row[: 3 + row[0] % (longest - 2)]) for row in rows]


def logs_of(trainer):
    """All that it has logged, but for times and speeds."""
    timed = ("runtime", "second", "time", "flos", "mfu", "seqplan/")
    entries = (sorted(entry.items()) for entry in trainer.state.log_history)
    return [(key, x) for entry in entries for key, x in entry if x is not None and not any(w in key for w in timed)]


def devices():
    """Lightning's arguments for the ranks of a pool, or for one process."""
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    if not dist.is_initialized():
        return {"accelerator": "cpu", "devices": 1}
    size = dist.get_world_size()
    return {"accelerator": "cpu", "devices": size, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
