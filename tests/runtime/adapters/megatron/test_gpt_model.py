"""A real Megatron-Core GPTModel with our attention gives every gradient of the stock model at cp 1."""

import pytest

from tests.support import megatron
from tests.support.megatron import Job

TOLERANCE = 2e-5
STRATEGIES = {name: {"strategy": name} for name in ("auto", "ring", "ulysses", "allgather", "direct")}
STRATEGIES["hybrid"] = {"strategy": "hybrid", "ulysses": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
pytestmark = pytest.mark.sweep
needs_sinks = pytest.mark.skipif(megatron.release() < (0, 15), reason="the stock attention has no window or sink")


@pytest.fixture(scope="module")
def check(own_ranks):
    oracles = {}

    def run(job, world=4):
        key = repr((job.batch, job.config))
        if key not in oracles:
            oracles[key] = own_ranks(1).run(megatron.oracle, job.batch, job.config)[0]
        results = own_ranks(world).run(megatron.step, job, oracles[key])
        assert {name for result in results for name in result["errors"]} == set(oracles[key])
        for result in results:
            assert {name: error for name, error in result["errors"].items() if not error <= TOLERANCE} == {}
        pairs = [result["pairs"] for result in results]
        assert min(pairs) > 0
        assert max(pairs) <= 1.3 * sum(pairs) / world
        return results

    return run


@pytest.mark.parametrize("batch", ["rows", "packed", "balanced"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_takes_the_tokens_as_they_are_cut(check, strategy, batch):
    results = check(Job(STRATEGIES[strategy], batch, cp=4))
    if batch == "rows":
        whole = 2 * 8 * megatron.MICROBATCHES * megatron.ROWS * 48 * 49 // 2
        assert sum(result["pairs"] for result in results) == whole


def test_documents_in_a_dense_mask_are_kept_apart(check):
    check(Job(STRATEGIES["hybrid"], "masked", cp=4))


@needs_sinks
@pytest.mark.parametrize(("batch", "softmax_type"), [("packed", "learnable"), ("balanced", "off-by-one")])
def test_windows_on_every_other_layer_and_sinks(check, batch, softmax_type):
    config = {"window_size": (5, 0), "window_attn_skip_freq": 2, "softmax_type": softmax_type}
    check(Job({}, batch, tp=2, config=config))


@pytest.mark.parametrize("batch", ["rows", "packed"])
def test_our_loss_takes_logits_cut_by_vocabulary(check, batch):
    check(Job({}, batch, tp=2, our_loss=True))


@pytest.mark.parametrize("batch", ["packed", "balanced"])
@pytest.mark.parametrize("recompute", [FULL, SELECTIVE], ids=["full", "selective"])
def test_a_pipeline_recomputes_each_micro_batch_with_its_own_documents(check, recompute, batch):
    check(Job({}, batch, pp=2, run_config=recompute, our_loss=True))


def test_another_rank_order(check):
    results = check(Job({}, "packed", order="tp-dp-ep-cp-pp", our_loss=True))
    assert results[0]["cp_ranks"] == [0, 2]


@pytest.mark.parametrize("batch", ["rows", "packed"])
@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "auto"])
@pytest.mark.parametrize(
    "axes", [{}, {"tp": 2}, {"pp": 2}, {"order": "tp-dp-ep-cp-pp"}], ids=["dp2", "tp2", "pp2", "reordered"]
)
def test_each_strategy_beside_each_other_axis(check, axes, strategy, batch):
    check(Job(STRATEGIES[strategy], batch, cp=4, **axes), world=8)


@pytest.mark.parametrize("batch", ["packed", "balanced"])
def test_tp_pp_and_cp_together_in_another_order(check, batch):
    results = check(Job({}, batch, tp=2, pp=2, order="cp-tp-ep-dp-pp", run_config=FULL, our_loss=True), world=8)
    assert results[0]["cp_ranks"] == [0, 1]


@pytest.mark.parametrize("batch", ["rows", "packed"])
def test_apply_takes_a_built_models_list_of_chunks(check, batch):
    check(Job(batch=batch, applied=True))
