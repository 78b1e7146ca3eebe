"""Find token mixing in the code that a user has put into a transformers stack, before it gives a wrong number.

The probe runs a tiny batch in which every token is a document, so that the plan's attention and gathered
modules mix nothing. In one row all tokens are equal, and must stay so. In another every second token is nan,
which must not spread. A nan passes even through weights of 0, so a mixer that starts switched off is found too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runtime.adapters.hf.backbone import SplitStack
from runtime.adapters.hf.context import RUN_KEYWORD, Run
from runtime.adapters.hf.multimodal.tower_schema import LayerCall
from runtime.base.patching import Override
from runtime.comm.transport import Group

_TRUSTED_PACKAGES = ("transformers.", "peft.", "accelerate.")
_PER_TOKEN = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.SiLU, nn.GELU, nn.ReLU, nn.Tanh)
_TRUSTED = {cls.forward for cls in (*_PER_TOKEN, nn.Module, nn.Identity, nn.Sequential)}
_TOKENS_A_RANK = 4


def refuse_unseen_mixers(found: SplitStack, prefix: str, arguments: dict[str, Any], group: Group) -> None:
    """Every rank of the group calls this, while the stack binds each token as a document."""
    gathered = {inner for module in found.gathered.modules.values() for inner in module.modules()}
    names = {module: name for name, module in found.module.named_modules(prefix=prefix)}
    others = [child for child in found.module.children() if set(child.modules()).isdisjoint(found.layers)]
    units = found.layers + (others if found.split == "inputs" else [])
    suspects = {unit: [m for m in unit.modules() if m not in gathered and _is_foreign(m)] for unit in units}
    faulty: list[nn.Module] = []
    if not any(suspects.values()):
        return
    with ExitStack() as stack, torch.no_grad(), _evaluating(found.module):
        for unit in filter(suspects.get, units):
            stack.enter_context(
                unit.register_forward_pre_hook(partial(_inject, found.stack.sequence), with_kwargs=True)
            )
            stack.enter_context(unit.register_forward_hook(partial(_judge, faulty.append)))
        found.module(**_tiny_batch(found, arguments, group.size))
    own = ", ".join(f"{names[m]} ({type(m).__name__})" for unit in faulty[:1] for m in suspects[unit][:3])
    if culprit := next(filter(None, group.all_gather_text(own)), None):
        raise ValueError(
            f"{culprit} mixes tokens outside attention, or depends on their place in the tensor, so it would be wrong "
            f"on a shard. Name it in sequences.{found.stack.sequence}.gather."
        )


def refuse_mixing_layers(
    layers: dict[str, nn.Module], tiny_input: Callable[[], tuple[Tensor, LayerCall]], run: Run
) -> None:
    """The same for a tower's layers. Every rank tries them on the same few equal tokens, and so judges them alike."""
    alone = _Alone(**vars(run))
    for name, layer in layers.items():
        suspects = [f"{own} ({type(m).__name__})" for own, m in layer.named_modules(prefix=name) if _is_foreign(m)]
        if not suspects:
            continue
        with torch.no_grad(), _evaluating(layer), run.streams.own():
            x, call = tiny_input()
            rows = _test_rows(x[None].expand(2, -1, -1))
            faulty: list[nn.Module] = []
            _judge(faulty.append, layer, (), torch.stack([call(layer, row, alone) for row in rows]))
        if faulty:
            raise ValueError(
                f"{', '.join(suspects[:3])} mixes tokens outside attention, or depends on their place in the tensor, "
                "so it would be wrong on a shard. A tower's layers may mix tokens only in attention."
            )


class _Alone(Run):
    """Each token sees only itself."""

    def attention(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return v + 0 * (q + k)


def _is_foreign(module: nn.Module) -> bool:
    forward = module.forward
    while isinstance(forward, Override):
        forward = forward.__wrapped__
    function = getattr(forward, "__func__", forward)
    return function not in _TRUSTED and not getattr(function, "__module__", "").startswith(_TRUSTED_PACKAGES)


def _tiny_batch(found: SplitStack, arguments: dict[str, Any], ranks: int) -> dict[str, Any]:
    name = found.stack.arguments[0]
    if name != "input_ids":
        return {name: arguments[name][[0, 0]]} | {n: True for n in found.stack.unread if arguments.get(n) is True}
    limit = getattr(found.module.config, found.stack.limits.get("position_ids", ""), None)
    tokens = min(_TOKENS_A_RANK * ranks + 1, limit or 1 << 20)
    return {name: torch.zeros(2, tokens, dtype=torch.int64, device=next(found.module.parameters()).device)}


def _inject(sequence: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    x = kwargs[RUN_KEYWORD].local(x, sequence) if RUN_KEYWORD in kwargs else x
    x = _test_rows(x)
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})


def _test_rows(like: Tensor) -> Tensor:
    token = torch.randn(like.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu")
    x = token.to(like).expand_as(like).clone()
    x[1, 1::2] = torch.nan
    return x


def _judge(blame: Callable[[nn.Module], None], module: nn.Module, args: object, output: Any) -> None:
    y = output[0] if isinstance(output, tuple) and isinstance(output[0], Tensor) else output
    if isinstance(y, Tensor) and y.ndim == 3 and len(y) == 2:
        clean = torch.cat([y[0], y[1, ::2]]).float()
        rounding = max(4 * torch.finfo(_coarsest(y)).eps, 1e-4)
        if not (clean - clean[0]).abs().max() <= rounding * clean[0].abs().max():
            blame(module)


def _coarsest(y: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(y.device.type) if torch.is_autocast_enabled(y.device.type) else y.dtype


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
