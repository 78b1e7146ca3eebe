"""Apply the plan to each trainer or accelerator that a program makes."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from wrapt import register_post_import_hook

from planner import Plan
from runtime.adapters.apply import apply
from runtime.base.patching import Forward, patched

_APPLIED = "_seqplan_launched"
_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def around(owner: object, name: str, run: Forward) -> None:
    """From now on, a call of this method or function is `run(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: run(original, *args, **kwargs)))


class Launcher:
    """A library is patched when the program imports it, so the program can still set its environment first."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.before_apply: list[Callable[[Any], None]] = []
        """Each is given a transformers Trainer before the plan is."""
        self._accelerators: list[Any] = []
        self._has_trainer = False
        self._is_in_trainer = False

    def install(self) -> None:
        register_post_import_hook(self._patch_trainer, "transformers.trainer")
        register_post_import_hook(self._patch_accelerator, "accelerate.accelerator")
        for module, name in _LIGHTNING.items():
            register_post_import_hook(partial(self._patch_lightning, name), module)
        register_optimizer_step_pre_hook(self._refuse_unwrapped_step)

    def has_wrapped(self) -> bool:
        return self._has_trainer or any(accelerator._models for accelerator in self._accelerators)

    def _patch_trainer(self, module: ModuleType) -> None:
        around(module.Trainer, "create_accelerator_and_postprocess", self._make_trainers_accelerator)
        # By then a subclass, or the script, has made all its changes to the trainer and its model.
        for name in ("train", "evaluate", "predict"):
            around(module.Trainer, name, self._use_trainer)

    def _patch_accelerator(self, module: ModuleType) -> None:
        around(module.Accelerator, "__init__", self._make_accelerator)

    def _patch_lightning(self, name: str, module: ModuleType) -> None:
        around(getattr(module, name), "__init__", self._make_lightning)

    def _make_trainers_accelerator(self, original: Forward, trainer: object) -> None:
        with patched(self, "_is_in_trainer", True):
            original(trainer)

    def _use_trainer(self, original: Forward, trainer: object, *args: object, **kwargs: object) -> object:
        if _APPLIED not in vars(trainer):
            for prepare in self.before_apply:
                prepare(trainer)
            apply(self.plan, trainer)
            vars(trainer)[_APPLIED] = self._has_trainer = True
        return original(trainer, *args, **kwargs)

    def _make_accelerator(self, original: Forward, accelerator: object, *args: object, **kwargs: object) -> None:
        original(accelerator, *args, **kwargs)
        if not self._is_in_trainer:
            self._accelerators.append(apply(self.plan, accelerator))

    def _make_lightning(self, original: Forward, host: object, *args: object, **kwargs: object) -> None:
        original(host, *args, **kwargs)
        apply(self.plan, host)
        self._has_trainer = True

    def _refuse_unwrapped_step(self, *_: object) -> None:
        if not self.has_wrapped():
            raise ValueError(
                "The program trains, but runtime run has wrapped no model. It needs a Trainer of transformers or "
                "Lightning, a Fabric, or an Accelerator that prepares the model. In a loop of your own, call "
                "runtime.apply, and start the script without runtime run."
            )
