"""What torch's allocator holds on real ranks: it is what `explain` predicts, and the keys shrink it."""

import pytest

from benchmarks.job import memory

# Between them, they use each key.
IN_THE_SWEEP = ("tiles", "heavy weights", "hybrid, all keys", "ep 2, heavy experts", "ep 4, sharded")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.sweep if name in IN_THE_SWEEP else pytest.mark.slow)
        for name in memory.CASES
    ],
)
def test_the_peak_of_a_step_is_predicted_within_a_tenth(ranks, name):
    case = memory.CASES[name]
    measured = ranks(memory.RANKS).run(memory.measured_bytes, case)[0]
    assert memory.predicted(case).peak.total == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_all_keys_leave_a_quarter_of_the_activations_of_checkpoints_alone(ranks):
    pool = ranks(memory.RANKS)
    alone, every = (pool.run(memory.activation_bytes, keys)[0] for keys in (memory.CHECKPOINT, memory.ALL_KEYS))
    assert every <= alone / 4
