"""Train a Megatron-Core GPTModel with seqplan's attention. The lines marked `seqplan` are all that a script changes.

torchrun --nproc-per-node 2 examples/megatron_gpt.py            # Megatron cuts the batch
torchrun --nproc-per-node 2 examples/megatron_gpt.py --packed   # seqplan cuts packed documents, with no padding
torchrun --nproc-per-node 1 examples/megatron_gpt.py --stock    # Megatron's own attention: the first line's losses

It has the three functions of a pretrain_gpt.py, and runs on CPUs. MindSpeed's scripts take the same lines.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import __version__, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron_on_cpu import layer_spec_without_attention, pretend_cuda

import planner
import runtime

VOCABULARY, LENGTH, MICROBATCHES = 64, 256, 2


def model_provider(config, args):
    layer_spec = get_gpt_layer_local_spec() if args.stock else layer_spec_without_attention()
    model = GPTModel(config, layer_spec, VOCABULARY, LENGTH, position_embedding_type="rope")
    if args.stock:
        return model
    return runtime.apply(planner.compile({"topology": {"cp": config.context_parallel_size}}), model)  # seqplan


def get_batch(data_iterator, model, args):
    ids, cu_seqlens = next(data_iterator)
    batch = {"tokens": ids[:, :-1], "labels": ids[:, 1:], "attention_mask": None}
    if args.packed:
        return runtime.shard_megatron_batch(model, batch, cu_seqlens)  # seqplan, for packs only
    return get_batch_on_this_cp_rank(batch)


def forward_step(args, data_iterator, model):
    batch = get_batch(data_iterator, model, args)
    return model(batch["tokens"], None, batch["attention_mask"], labels=batch["labels"]), loss_func


def loss_func(losses):
    """Megatron's token losses stay as they are. Release 0.12 wants the count of the whole CP group."""
    totals = torch.stack([losses.detach().sum(), torch.tensor(losses.numel())])
    dist.all_reduce(totals, group=parallel_state.get_context_parallel_group())
    count = totals[1] if __version__.startswith("0.12") else torch.tensor(losses.numel())
    return losses.sum(), count.int(), {"loss": float(totals[0] / totals[1])}


def batches():
    """Tokens that count upwards, with other documents in each batch. All CP ranks draw the same."""
    generator = torch.Generator().manual_seed(0)
    while True:
        ids = (torch.randint(VOCABULARY, (1, 1), generator=generator) + torch.arange(LENGTH + 1)) % VOCABULARY
        ends = torch.randperm(LENGTH - 1, generator=generator)[:3] + 1
        yield ids, [0, *sorted(ends.tolist()), LENGTH]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choices = parser.add_mutually_exclusive_group()
    choices.add_argument("--packed", action="store_true")
    choices.add_argument("--stock", action="store_true")
    args = parser.parse_args()
    pretend_cuda()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(context_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        context_parallel_size=dist.get_world_size(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias_dropout_fusion=False,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    torch.manual_seed(0)
    model = model_provider(config, args)
    model.model_type = ModelType.encoder_or_decoder
    model, data_iterator = DistributedDataParallel(config, DistributedDataParallelConfig(), model), batches()
    for step in range(4):
        model.zero_grad_buffer()
        reports = get_forward_backward_func()(
            forward_step_func=partial(forward_step, args),
            data_iterator=data_iterator,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        for parameter in model.parameters():
            parameter.data -= 0.2 * parameter.main_grad
        if dist.get_rank() == 0:
            print(f"step {step}: loss {sum(report['loss'] for report in reports) / MICROBATCHES:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
