"""Forward and backward of some of Llama 3 8B's layers, with a new pack of long documents in each step.

The vocabulary is small, so that the layers set the time. The gradients' all-reduce is left out with the wire.
"""

import copy
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import planner
import runtime
from benchmarks.one_gpu import whole
from benchmarks.one_gpu.clock import those_that_run
from benchmarks.one_gpu.layer import LONG_DOCUMENTS, draw_pack
from runtime.comm.loopback import Loopback
from runtime.comm.transport import Group

NAME, TARGET = "training step", 0.92
LAYERS, VOCABULARY = 4, 1024
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
CPU_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


def steps(model, options, *, on_new_pack=lambda documents: None):
    """Each call is one step. Every contender gets the same series of packs."""
    seeds = count()

    def step():
        documents = draw_pack(options.tokens, *LONG_DOCUMENTS, seed=next(seeds))
        on_new_pack(documents)
        positions = torch.cat([torch.arange(length) for length in documents])[None]
        ids = positions % VOCABULARY
        batch = {"input_ids": ids, "labels": ids, "position_ids": positions}
        batch = {name: tensor.to(options.device, non_blocking=True) for name, tensor in batch.items()}
        model(**batch, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def stock(model, attention, options):
    """attention: a name that transformers knows, or a function from a pack to one of `whole`."""
    model, current = copy.deepcopy(model), {}
    if isinstance(attention, str):
        model.set_attn_implementation(attention)
        return steps(model, options)

    def attend(module, q, k, v, *arguments, **keywords):
        return current["attend"](*(tensor.transpose(1, 2) for tensor in (q, k, v))), None

    transformers.AttentionInterface.register(name := f"varlen_{id(model)}", attend)
    model.set_attn_implementation(name)
    return steps(model, options, on_new_pack=lambda pack: current.update(attend=attention(pack)))


@contextmanager
def contenders(name, options):
    """The stock model on each kind of attention, and the last rank, whose peers always agree with it."""
    sizes = SIZES if options.device == "cuda" else CPU_SIZES
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, vocab_size=VOCABULARY, **sizes)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()

    def libraries(pack):
        found = whole.installed(pack, None, None, options.device, config.head_dim)
        return found | {"flash": whole.flash(pack, None, options.device)}

    kinds = {name: lambda pack, name=name: libraries(pack)[name] for name in libraries([1])}
    kinds |= {"flex": "flex_attention"} if options.device == "cuda" else {"sdpa": "sdpa"}
    alone = those_that_run({name: stock(model, kind, options) for name, kind in kinds.items()})
    wire = Loopback(torch.rand(4 * options.tokens, sizes["hidden_size"], device=options.device, dtype=torch.bfloat16))
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=options.cp - 1, world_size=options.cp, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        stack.enter_context(patch.object(Group, "all_gather", lambda group, numbers, step=None: [numbers] * group.size))
        stack.enter_context(patch.multiple(Group, post=wire.post, all_to_all=wire.all_to_all))
        plan = planner.compile({"topology": {"cp": options.cp, "strategy": options.strategy}})
        yield alone, {options.cp - 1: steps(runtime.apply(plan, model), options)}
