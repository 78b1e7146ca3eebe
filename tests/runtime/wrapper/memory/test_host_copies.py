"""Offloaded tensors come back as they were, also where the copies run late, as on a side stream."""

import weakref
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from runtime.wrapper.memory import host_copies

ACCELERATOR = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.hardware])


class LateStream(host_copies._AtOnce):
    """A copy is made only when it is awaited. Until then its target holds NaNs."""

    def __init__(self):
        self.log = []

    def start(self, targets, sources, on_device):
        self.log.append("start")
        for target in targets:
            target.fill_(255)
        return [(target.data, source) for target, source in zip(targets, sources, strict=True)]

    def wait(self, event):
        self.log.append("wait")
        while event:
            torch.Tensor.copy_(*event.pop())


def through_layers(x, layer, count=3):
    offloader, inputs = host_copies.Offloader(), []
    for _ in range(count):
        inputs.append(weakref.ref(x.untyped_storage()))
        with offloader.saving([x]):
            x = checkpoint(layer, x, use_reentrant=False)
    return x, [each() is not None for each in inputs]


@pytest.mark.parametrize("device", ["cpu", ACCELERATOR])
def test_a_transposed_tensor_of_several_blocks_leaves_the_device_and_comes_back(device):
    start = torch.randn(5, 7, 3, device=device, dtype=torch.bfloat16, requires_grad=True)
    with patch.object(host_copies, "_BLOCK_BYTES", 64):
        out, on_device = through_layers((2 * start).permute(2, 0, 1), torch.sin)
        (got,) = torch.autograd.grad(out.sum(), start)
    assert on_device == [False, False, True]
    assert torch.equal(got, torch.autograd.grad((2 * start).sin().sin().sin().sum(), start)[0])


def test_each_copy_has_a_layers_computation_between_its_start_and_its_wait():
    stream, start = LateStream(), torch.randn(8, requires_grad=True)

    def layer(x):
        stream.log.append("layer")
        return x.sin()

    with patch.object(host_copies, "side_stream", lambda device: stream):
        (got,) = torch.autograd.grad(through_layers(2 * start, layer)[0].sum(), start)
    assert torch.equal(got, torch.autograd.grad((2 * start).sin().sin().sin().sum(), start)[0])
    assert stream.log == ["start", "layer", "wait"] * 5 + ["layer"]


def test_a_layer_that_changes_its_input_is_an_error():
    with pytest.raises(RuntimeError, match="changed its input in place"):
        through_layers(2 * torch.randn(8, requires_grad=True), lambda x: x.add_(1).sin())
