"""What MindSpeed does to torch, for the whole process. Its patches of `Tensor.type` and of collectives concern NPUs."""

import os

import torch


def view_copies():
    """`Tensor.view` first copies a tensor that is not contiguous."""
    stock = torch.Tensor.view
    return lambda tensor, *args, **kwargs: stock(tensor.contiguous(), *args, **kwargs)


def patch_if_asked():
    if os.environ.get("MINDSPEED_PATCHES"):
        torch.Tensor.view = view_copies()
