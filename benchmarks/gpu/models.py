"""Small models on several ranks, each beside the stock model in one process: the loss and all gradients."""

import copy
from importlib.util import find_spec

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.gpu.ranks import start_on_device
from benchmarks.timing import say, say_row

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
DELTA_RULE = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
# In bfloat16 the stock model differs as much from itself on another attention kernel.
TOLERANCES = {torch.bfloat16: 0.03, torch.float32: 1e-4}


def differences(config, memory, device, dtype):
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()
    plan = planner.compile({"topology": {"cp": dist.get_world_size()}, "memory": memory})
    ours = runtime.apply(plan, copy.deepcopy(stock))
    ids = torch.randint(config.vocab_size, (1, 4099 if device.type == "cuda" else 131)).to(device)
    losses = [model(input_ids=ids, labels=ids, use_cache=False).loss for model in (ours, stock)]
    for loss in losses:
        loss.backward()
    got, want = (torch.cat([each.grad.float().flatten() for each in model.parameters()]) for model in (ours, stock))
    return abs(losses[0].item() / losses[1].item() - 1), float((got - want).norm() / want.norm())


def main():
    device = start_on_device(__doc__)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    scans = "flash-linear-attention's kernels" if find_spec("fla") and device.type == "cuda" else "torch's scans"
    cases = {
        "Llama": (transformers.LlamaConfig(**SIZES), {}),
        "Llama, checkpoints offloaded": (transformers.LlamaConfig(**SIZES), {"checkpoint": "layers", "offload": True}),
        f"Qwen3.5 on {scans}": (transformers.Qwen3_5TextConfig(**SIZES, **DELTA_RULE), {}),
    }
    say(f"{dist.get_world_size()} ranks over {dist.get_backend_config()}, in {dtype}\n")
    say_row("model", "loss difference", "gradient difference", header=True)
    found = []
    for name, case in cases.items():
        found += differences(*case, device, dtype)
        say_row(name, *(f"{each:.1e}" for each in found[-2:]))
    dist.destroy_process_group()
    if not all(each <= TOLERANCES[dtype] for each in found):
        raise SystemExit(f"A model differs from one process by more than {TOLERANCES[dtype]}.")


if __name__ == "__main__":
    main()
