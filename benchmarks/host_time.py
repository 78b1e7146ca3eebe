"""The host's time for one attention layer on the CUDA path, beside that of cp 1. It needs Triton, and no GPU.

    python -m benchmarks.host_time

One rank of four runs `runtime.attention`, forward and backward, on tensors so small that their size costs nothing.
The attention ops, Triton's launches and the wire are stubbed, so the time is seqplan's own and that of torch's
dispatcher. With --launchers, the Python side of Triton and of torch.distributed runs too.
"""

import argparse
import time
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.backends.compiler import GPUTarget

import planner
import runtime
from benchmarks.timing import Ratio
from runtime.attn import prepare
from runtime.comm.transport import Group
from runtime.kernels.choice import KernelChoice, Route
from runtime.kernels.libraries.cudnn import Cudnn
from runtime.kernels.triton import config

CP, RANK, HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8, 4, 8
# A layer of 32,768 tokens, with every length divided by this.
SHRINK = 64
TOKENS = 32768 // SHRINK
PACK = [61, 17, 139, 43, 9, 101, 113, 29]
CASES = {
    "causal, ring": ([TOKENS], None, "ring", "zigzag"),
    "causal, ulysses": ([TOKENS], None, "ulysses", "contiguous"),
    "packed, direct": (PACK, None, "direct", "balanced"),
    "packed, ring": (PACK, None, "ring", "zigzag"),
    "packed, ulysses": (PACK, None, "ulysses", "contiguous"),
    "window, direct": ([TOKENS], 4096 // SHRINK, "direct", "balanced"),
}


def stock_kernels(compiled, traits):
    """What a stock install is expected to pick: cuDNN for tiles from a side of 2,048, and Triton for the rest."""
    ours = config.candidates(traits)[0]
    routes = (Route(2048 // SHRINK, (Cudnn(Cudnn().block // SHRINK),), ours), Route(1, (), ours))
    return KernelChoice(routes, routes)


def layer(cp, documents, window, strategy, layout):
    sequences = {"text": {"documents": documents, "layout": layout}}
    attention = {"decoder": {"heads": HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "window": window}}
    topology = {"cp": cp, "strategy": strategy}
    plan = planner.compile({"topology": topology, "sequences": sequences, "attention": attention})
    whole = [torch.zeros(1, TOKENS, heads, HEAD_DIM, dtype=torch.bfloat16) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    operands = [runtime.shard(plan, tensor, 1).requires_grad_() for tensor in whole]
    dout = torch.zeros_like(operands[0])

    def run():
        torch.autograd.grad(runtime.attention(plan, *operands, order="bshd"), operands, dout)

    run()
    return run


def nothing(*arguments, **keywords):
    return None


def stub_the_device(stack, *, launchers):
    """Attention ops return empty tensors, and a Triton launch stops where the driver would be called."""

    def cudnn(q, k, v, *arguments, **keywords):
        return torch.empty_like(q), torch.empty(*q.shape[:3], 1), q, q, 0, 0, q, q, q

    def gradients(dout, q, k, v, *arguments, **keywords):
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)

    def compile_nothing(self, key, signature, device, *arguments):
        kernel = SimpleNamespace(launch_metadata=nothing, run=nothing, function=None, packed_metadata=None)
        self.device_caches[device][0][key] = kernel
        return kernel

    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", gradients, "CPU")
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    stack.enter_context(patch.object(triton.runtime.driver, "_active", driver))
    stack.enter_context(patch.object(triton.JITFunction, "_do_compile", compile_nothing))
    stack.enter_context(patch("torch.cuda.get_device_capability", lambda device: (9, 0)))
    stack.enter_context(patch("torch.backends.cudnn.is_available", lambda: True))
    stack.enter_context(patch.multiple(prepare, select_kernels=stock_kernels, _compared_once=lambda *_: nullcontext()))
    if not launchers:
        stack.enter_context(patch.multiple(Group, post=lambda *_: nothing, all_to_all=lambda *_: nothing))
        stack.enter_context(patch.object(triton.JITFunction, "__getitem__", lambda self, grid: nothing))


def milliseconds(run, calls=10):
    started = time.thread_time()
    for _ in range(calls):
        run()
    return (time.thread_time() - started) * 1000 / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--launchers", action="store_true", help="count Triton's and torch.distributed's Python too")
    options = parser.parse_args()
    repeats, launchers = options.repeats, options.launchers
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=RANK, world_size=CP, store=FakeStore())
    with ExitStack() as stack:
        stub_the_device(stack, launchers=launchers)
        before, now = ({name: layer(cp, *case) for name, case in CASES.items()} for cp in (1, CP))
        print(f"| Case | cp 1 (ms) | cp {CP} (ms) | Ratio |\n|---|---|---|---|")
        for name in CASES:
            old, new = zip(
                *((milliseconds(before[name]), milliseconds(now[name])) for _ in range(repeats)), strict=True
            )
            print(f"| {name} | {min(old):.2f} | {min(new):.2f} | {Ratio.of(new, old)} |")


if __name__ == "__main__":
    main()
