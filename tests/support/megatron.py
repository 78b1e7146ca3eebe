"""One training step of a real Megatron-Core GPTModel, with Megatron's own DDP and schedules.

The oracle is the stock model in a process of its own, at cp 1, on one document at a time. Megatron changes the whole
process, so it is imported only inside functions, which run on pools that no other test uses.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

import planner
import runtime
from examples.megatron_on_cpu import pretend_cuda
from tests.support.spies import computed_pairs

VOCABULARY, LENGTH, MICROBATCHES, ROWS = 64, 48, 4, 2
# Each micro-batch has other documents, so a binding that is kept too long shows. They are padded to multiples of 8.
PACKS = ((13, 22, 7), (45,), (8, 3, 30), (21, 24))
SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 8, "num_query_groups": 4, "kv_channels": 8}
PLAIN = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": True, "init_method_std": 0.2}
PLAIN |= {"pipeline_dtype": torch.float32, "bias_dropout_fusion": False}


def release():
    return tuple(map(int, version("megatron-core").split(".")[:2]))


@dataclass(frozen=True)
class Job:
    """batch: `rows`, `packed` (thd, padded), `balanced` (shard_megatron_batch) or `masked` (documents by a dense mask).

    config: changes the numbers, so the oracle has it too. run_config: does not.
    """

    topology: dict = field(default_factory=dict)
    batch: str = "rows"
    cp: int = 2
    tp: int = 1
    pp: int = 1
    order: str = "tp-cp-ep-dp-pp"
    config: dict = field(default_factory=dict)
    run_config: dict = field(default_factory=dict)
    our_loss: bool = False
    applied: bool = False


_started = []


def start(cp=1, tp=1, pp=1, order="tp-cp-ep-dp-pp"):
    pretend_cuda()
    from megatron.core import parallel_state, tensor_parallel

    if _started != [cp, tp, pp, order]:
        parallel_state.destroy_model_parallel()
        # 0.12 leaves these behind, and every release leaves the groups' threads.
        parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None
        dist.barrier()
        for group in [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]:
            dist.destroy_process_group(group)
        sizes = {"context_parallel_size": cp, "order": order, "create_gloo_process_groups": False}
        parallel_state.initialize_model_parallel(tp, pp, **sizes)
        _started[:] = [cp, tp, pp, order]
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return parallel_state


def config_of(cp=1, tp=1, pp=1, **options):
    from megatron.core.transformer import TransformerConfig

    sizes = {"context_parallel_size": cp, "tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    return TransformerConfig(**SIZES | PLAIN | sizes | options)


def gpt(config, core_attention=None):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    spec = get_gpt_layer_local_spec()
    if core_attention is not None:
        spec.submodules.self_attention.submodules.core_attention = core_attention
    ends = {"pre_process": parallel_state.is_pipeline_first_stage()}
    ends["post_process"] = parallel_state.is_pipeline_last_stage()
    return GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope", **ends)


class HostsAttention(torch.nn.Module):
    """It stands for TransformerEngine's or MindSpeed's. Megatron's own cannot be built under CP."""

    def __init__(self, **options):
        super().__init__()


def documents(number, batch):
    """The rows of a micro-batch, each a list of documents, each [its length + 1] tokens."""
    generator = torch.Generator().manual_seed(number)
    rows = {"rows": [(LENGTH,)] * ROWS, "packed": [PACKS[number]]}.get(batch)
    rows = rows or [(*PACKS[number][:-1], LENGTH - sum(PACKS[number][:-1]))] * ROWS
    return [[torch.randint(VOCABULARY, (size + 1,), generator=generator) for size in row] for row in rows]


def targets_in_all(batch):
    return sum(len(d) - 1 for number in range(MICROBATCHES) for row in documents(number, batch) for d in row)


def oracle(batch, options):
    """The weights, and the gradients of the mean loss over all micro-batches."""
    start()
    model = gpt(config_of(**options))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * (1 if "softmax_offset" in name else 0.1)
    for number in range(MICROBATCHES):
        for document in (document[None] for row in documents(number, batch) for document in row):
            hidden = torch.ones(1, 1, *[document.shape[1] - 1] * 2, dtype=torch.bool).triu(1)
            losses = model(document[:, :-1], None, hidden, labels=document[:, 1:])
            (losses.sum() / targets_in_all(batch)).backward()
    return {name: (p.detach().numpy(), p.grad.numpy()) for name, p in model.named_parameters()}


def two_chunks(x, dim, cp, rank):
    chunks = x.chunk(2 * cp, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def inputs(job, model, number, cp_rank):
    """The keywords of the model's forward, and this rank's labels with -100 for padding."""
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.utils import get_batch_on_this_cp_rank

    rows = documents(number, job.batch)
    sizes = [len(document) - 1 for document in rows[0]]
    ends = [0, *accumulate(sizes)]
    if job.batch == "packed":
        slots = [-(-size // 8) * 8 for size in sizes]

        def cut(part, filler):
            padded = (torch.nn.functional.pad(d[part], (0, -(len(d) - 1) % 8), value=filler) for d in rows[0])
            return torch.cat([two_chunks(document, 0, job.cp, cp_rank) for document in padded])[None]

        real, padded = (torch.tensor([0, *accumulate(each)], dtype=torch.int32) for each in (sizes, slots))
        params = PackedSeqParams("thd", real, real, padded, padded, max(slots), max(slots))
        keywords = {"input_ids": cut(slice(-1), 0), "attention_mask": None, "packed_seq_params": params}
        return keywords, cut(slice(1, None), -100)
    parts = {"input_ids": slice(-1), "labels": slice(1, None)}
    batch = {name: torch.stack([torch.cat([d[part] for d in row]) for row in rows]) for name, part in parts.items()}
    if job.batch == "balanced":
        batch = runtime.shard_megatron_batch(model, batch, ends)
    else:
        visible = torch.block_diag(*(torch.ones(b - a, b - a).tril() for a, b in pairwise(ends)))
        batch = get_batch_on_this_cp_rank(batch | {"attention_mask": (visible == 0).repeat(ROWS, 1, 1, 1)})
    labels = batch.pop("labels")
    return batch, labels


def step(job, reference):
    """On each rank: the largest error of any gradient, relative to its largest entry, and the pairs computed."""
    state = start(job.cp, job.tp, job.pp, job.order)
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func

    options = {"calculate_per_token_loss": not job.our_loss, "finalize_model_grads_func": finalize_model_grads}
    config = config_of(job.cp, job.tp, job.pp, **options | job.config | job.run_config)
    plan = planner.compile({"topology": {"cp": job.cp, **job.topology}})
    model = (
        runtime.apply(plan, [gpt(config, HostsAttention)])[0]
        if job.applied
        else gpt(config, runtime.core_attention(plan))
    )
    model.model_type = ModelType.encoder_or_decoder
    wanted = _load(model, reference, state.get_tensor_model_parallel_rank())
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    numbers = range(MICROBATCHES)[state.get_data_parallel_rank() :: state.get_data_parallel_world_size()]

    def megatrons_loss(labels, losses):
        count = (labels >= 0).sum().int()
        if release() < (0, 13):
            dist.all_reduce(count, group=state.get_context_parallel_group())
        return (losses * (labels >= 0)).sum(), count, {}

    def our_loss(labels, logits):
        count = targets_in_all(job.batch) / len(numbers)
        return runtime.cross_entropy(plan, logits, labels, num_items_in_batch=count, vocab_parallel=True) / job.cp, {}

    def forward_step(batches, model):
        keywords, labels = inputs(job, model, next(batches), state.get_context_parallel_rank())
        if job.our_loss:
            return model(position_ids=None, **keywords), partial(our_loss, labels)
        return model(position_ids=None, labels=labels.clamp(min=0), **keywords), partial(megatrons_loss, labels)

    with computed_pairs() as pairs:
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(numbers),
            model=ddp,
            num_microbatches=len(numbers),
            seq_length=LENGTH,
            micro_batch_size=1 if job.batch == "packed" else ROWS,
            forward_only=False,
        )
    errors = {name: float((p.main_grad - grad).abs().max() / grad.abs().max()) for name, (p, grad) in wanted.items()}
    return {"errors": errors, "pairs": sum(pairs), "cp_ranks": state.get_context_parallel_global_ranks()}


def _load(model, reference, tp_rank):
    """Give each parameter its part of the oracle's, and return it with its part of the oracle's gradient."""
    wanted = {}
    for name, parameter in model.named_parameters():
        if match := re.search(r"layers\.(\d+)", name):
            name = name.replace(match[0], f"layers.{model.decoder.layers[int(match[1])].layer_number - 1}")
        weight, grad = map(torch.from_numpy, reference[name])
        for dim, size in enumerate(parameter.shape):
            if size < weight.shape[dim]:
                weight, grad = (whole.narrow(dim, tp_rank * size, size) for whole in (weight, grad))
        parameter.data.copy_(weight)
        wanted[name] = parameter, grad
    return wanted
