"""Let Megatron-Core run on CPU ranks over gloo, for the example and the tests. A GPU or an NPU needs none of it."""

import functools

import torch


@functools.cache
def pretend_cuda() -> None:
    """For the rest of the process, what Megatron asks of CUDA is done on the CPU."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *args: None
    torch.Tensor.cuda = lambda tensor, *args, **options: tensor
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = lambda *args, **options: torch.get_rng_state()

    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = lambda state, *args, **options: torch.set_rng_state(state)


def layer_spec_without_attention():
    """It stands for TransformerEngine's or MindSpeed's layer spec. Megatron's local attention refuses a cp above 1."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.identity_op import IdentityOp

    layer_spec = get_gpt_layer_local_spec()
    layer_spec.submodules.self_attention.submodules.core_attention = IdentityOp
    return layer_spec


def _on_cpu(factory):
    def make(*args, pin_memory=False, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)

    return make
