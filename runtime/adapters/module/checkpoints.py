"""The one use of checkpointing in which a recomputation would not get its shards back."""

from typing import NoReturn

from runtime.adapters.module.placement import Run
from runtime.adapters.module.stack_inspection import in_checkpoint
from runtime.base.torch_internals import in_backward, saved_tensor_hooks


def hides_inputs() -> bool:
    """Inputs that pass through saved-tensor hooks come back as plain tensors, which would be taken as whole."""
    hooks = [] if in_backward() else saved_tensor_hooks()
    inner = (getattr(hook, "__module__", None) for hook in hooks[1:])
    return bool(hooks) and ("torch.utils.checkpoint" in inner or in_checkpoint())


def refuse_hidden_inputs(run: Run) -> NoReturn:
    raise ValueError(
        f"{run.where()} is checkpointed inside another checkpoint or under saved-tensor hooks, such as "
        "save_on_cpu, so its recomputation could not be split. Use one level of checkpointing, without the hooks."
    )
