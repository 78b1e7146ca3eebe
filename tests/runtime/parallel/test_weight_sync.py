"""All ranks compute with the first rank's weights, whenever and however those were made."""

import pytest
import torch
import torch.distributed as dist

import runtime
from tests.support.families import assert_same_step, own_rows, plan_of
from tests.support.models import assert_close, tiny, token_ids

IDS = token_ids(2, 37)
BATCH = {"input_ids": IDS, "labels": IDS}


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def drawn_again(model):
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.weight)
    return model


def one_number_through_data(model):
    model.lm_head.weight.data[-1, 3].normal_()
    return model


def replaced(model):
    model.model.norm.weight = torch.nn.Parameter(torch.rand(32))
    return model


def changed_without_a_common_seed(change, cp, training):
    model = runtime.apply(plan_of(cp), tiny().train(training))
    model(**own_rows(BATCH, cp))
    torch.manual_seed(dist.get_rank())
    model, reference = change(model), tiny().train(training)
    torch.manual_seed(0)
    reference = change(reference)
    assert_same_step(model, reference, own_rows(BATCH, cp), BATCH)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("change", [with_lora, drawn_again, one_number_through_data, replaced])
def test_a_change_after_apply_gives_the_first_ranks_weights(ranks, change, size, training):
    ranks(size).run(changed_without_a_common_seed, change, 2, training)


def evaluated_after_a_change():
    model = runtime.apply(plan_of(), tiny().eval())
    torch.manual_seed(dist.get_rank())
    model, reference = with_lora(model), tiny().eval()
    torch.manual_seed(0)
    with torch.no_grad():
        assert_close(model(IDS).logits, with_lora(reference)(IDS).logits)
    if dist.get_rank() == 1:
        model.get_base_model().extra = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="have different parameters"):
        model(IDS)


def test_so_does_one_before_an_evaluation_and_other_modules_are_refused(ranks):
    ranks(2).run(evaluated_after_a_change)


def registered_in_the_ranks_own_order(register):
    model = tiny()
    for name in ("a", "bb")[:: 1 if dist.get_rank() else -1]:
        register(model.model.norm, name, torch.nn.Parameter(torch.tensor([float(len(name))])))
    try:
        runtime.apply(plan_of(), model)
    except ValueError as error:
        return str(error)
    return float(model.model.norm.a), float(model.model.norm.bb)


def test_buffers_are_shared_by_name_and_parameters_in_another_order_are_refused(ranks):
    assert ranks(2).run(registered_in_the_ranks_own_order, torch.nn.Module.register_buffer) == [(1, 2)] * 2
    for message in ranks(2).run(registered_in_the_ranks_own_order, torch.nn.Module.register_parameter):
        assert "in the same order" in message
