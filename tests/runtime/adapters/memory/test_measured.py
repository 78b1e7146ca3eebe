"""What torch's allocator holds on real ranks: it is what `explain` predicts, and the keys shrink it."""

import pytest

from benchmarks.job import memory
from tests.support.stack import swept

QUICK = ("offload, qwen3", "tiles")


@pytest.mark.parametrize("name", [name if name in QUICK else swept(name) for name in memory.CASES])
def test_the_peak_of_a_step_is_predicted_within_a_tenth(ranks, name):
    case = memory.CASES[name]
    measured = ranks(memory.RANKS).run(memory.measured_bytes, case)[0]
    assert memory.predicted(case).peak.total == pytest.approx(measured, rel=0.1)


@pytest.mark.sweep
def test_all_keys_leave_a_quarter_of_the_activations_of_checkpoints_alone(ranks):
    pool = ranks(memory.RANKS)
    alone, every = (pool.run(memory.activation_bytes, keys)[0] for keys in (memory.CHECKPOINT, memory.ALL_KEYS))
    assert every <= alone / 4
