"""Train a small Flux transformer by flow matching, at a new resolution in each step, and compare it with one process.

torchrun --nproc-per-node 2 examples/flux.py
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel

import planner
import runtime

CHANNELS, WORDS, TEXT_WIDTH = 16, 12, 32


def batch_of(height, width):
    """Every rank of a CP group draws the same latents, noise and times, since their seeds are equal."""
    latents, noise, time = (
        torch.randn(2, height * width, CHANNELS),
        torch.randn(2, height * width, CHANNELS),
        torch.rand(2),
    )
    inputs = {
        "hidden_states": torch.lerp(latents, noise, time[:, None, None]),
        "timestep": time,
        "encoder_hidden_states": torch.randn(2, WORDS, TEXT_WIDTH),
        "pooled_projections": torch.randn(2, TEXT_WIDTH),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)),
        "txt_ids": torch.zeros(WORDS, 3, dtype=torch.long),
    }
    return inputs, noise - latents


def train_step(model, inputs, velocity):
    model.zero_grad()
    loss = F.mse_loss(model(**inputs).sample, velocity)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def main():
    torch.manual_seed(0)
    reference = FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=3,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
    )
    model = runtime.apply(planner.compile({"topology": {"cp": 2}}), copy.deepcopy(reference))
    difference = 0.0
    for size in ((16, 16), (9, 21), (13, 7)):
        batch = batch_of(*size)
        results = zip(train_step(model, *batch), train_step(reference, *batch), strict=True)
        difference = max(difference, *((ours - theirs).abs().max().item() for ours, theirs in results))
    if dist.get_rank() == 0:
        print(f"Largest difference from one process, in the losses and all gradients: {difference:.1e}")


if __name__ == "__main__":
    main()
