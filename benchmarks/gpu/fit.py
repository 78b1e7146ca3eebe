"""What `planner fit` predicts for four of Llama 3 8B's layers, beside a measured step with AdamW."""

import tempfile

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.allocations import peak_bytes
from benchmarks.gpu.ranks import start_on_device
from benchmarks.one_gpu.clock import milliseconds
from benchmarks.one_gpu.step import CPU_SIZES, LAYERS, SIZES, VOCABULARY
from benchmarks.timing import say, say_row
from planner.job.estimate import Job
from planner.plan import compiled_of

PRESETS = ("a100", "h200", "b200", "h100")


def main():
    device = start_on_device(__doc__)
    on_gpu, cp = device.type == "cuda", dist.get_world_size()
    name = torch.cuda.get_device_name().lower() if on_gpu else "cpu"
    preset = next((each for each in (*PRESETS, "cpu") if each in name), PRESETS[-1])
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, vocab_size=VOCABULARY, **SIZES if on_gpu else CPU_SIZES)
    tokens = cp * (8192 if on_gpu else 256)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        spec = {"topology": {"cp": cp, "hardware": preset}, "dtype": "bfloat16"}
        spec |= {"sequences": {"text": {"length": tokens}}}
        job = Job.of(compiled_of(planner.compile(spec | {"model": folder})))
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model = runtime.apply(planner.compile(spec), model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    ids = torch.randint(VOCABULARY, (1, tokens)).to(device)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = milliseconds(step, device.type) / 1000
    peak = torch.cuda.max_memory_allocated() if on_gpu else peak_bytes(step) + 3 * model.get_memory_footprint()
    say(f"{tokens:,} tokens on {cp} ranks, predicted with the {preset} preset\n")
    say_row("", "predicted", "measured", "ratio", "target", header=True)
    for what, predicted, measured, target in (
        ("seconds", job.seconds, seconds, "0.85 to 1.15"),
        ("GiB", job.peak.total / 2**30, peak / 2**30, "0.9 to 1.1"),
    ):
        say_row(what, f"{predicted:.3g}", f"{measured:.3g}", f"{predicted / measured:.2f}", target)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
