"""The rule for each torch function. One that has no rule gets the whole sequence."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from runtime.adapters.module import op_rules, sdpa, view_rules
from runtime.adapters.module.checkpoints import hides_inputs, refuse_hidden_inputs
from runtime.adapters.module.op_call import Call, NeedsWholeError
from runtime.adapters.module.sharded_tensor import NOT_COMPILED, local, whole_shape
from runtime.adapters.module.stack_inspection import caller, custom_function, is_autograd, is_compiler, is_hook
from runtime.base.torch_internals import in_backward

Rule = Callable[[Call], Any]


def _shape(call: Call) -> Any:
    x, frame = call.args[0], caller()
    if is_hook(frame):
        x.place.run.watcher = (id(frame), frame.f_code)
    elif not is_autograd(frame):
        return call.on(torch.empty(whole_shape(x), device="meta"), *call.args[1:], **call.kwargs).raw()
    return call.raw()


def _described(call: Call) -> str:
    """Printing is often done on one rank alone, so it must not gather."""
    x = call.args[0]
    return f"Shard of {list(whole_shape(x))} along dim {x.place.dim}: {local(x)!r}"


def _backward(call: Call) -> Any:
    """A reentrant checkpoint starts this from its outputs, with the gradients of the rank's tokens."""
    with torch.enable_grad():
        plain = call.changed(local)
    return plain.func(*plain.args, **plain.kwargs)


def _refused(call: Call) -> Any:
    place = call.shards[0].place
    if is_compiler(caller()):
        raise ValueError(NOT_COMPILED)
    raise ValueError(
        f"{place.run.where()} calls {call.name} on a shard, whose memory holds only this rank's tokens. "
        f"Name the module in sequences.{place.sequence}.gather."
    )


_NAMES: dict[Rule, str] = {
    Call.raw: """dtype device layout ndim dim ndimension requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested
        is_sparse is_quantized is_mkldnn is_mps is_xpu is_floating_point is_complex is_inference element_size itemsize
        get_device _version _base _is_view output_nr retain_grad retains_grad grad register_hook __set__ new_zeros
        new_ones new_empty new_full result_type names is_contiguous""",
    _shape: "shape size numel nelement __len__",
    _described: "__repr__ __format__",
    _refused: "data_ptr untyped_storage storage as_strided set_ resize_ transpose_ t_ squeeze_ unsqueeze_",
    op_rules.same_place: """to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone detach
        detach_ data requires_grad_ zeros_like ones_like empty_like full_like real imag conj view_as_real""",
    op_rules.pointwise: """radd rsub rmul rdiv rtruediv rpow rmod rfloordiv truediv floordiv mod and or xor rand ror
        rxor invert iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor multiply divide subtract negative
        floor_divide relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish hardsigmoid
        log_sigmoid masked_fill copy fill zero polar complex""",
    op_rules.where: "where",
    op_rules.random: "dropout dropout_ alpha_dropout rand_like randn_like bernoulli bernoulli_ normal_ uniform_",
    op_rules.over_last_dims: "layer_norm rms_norm",
    op_rules.over_last_dim: "linear view_as_complex",
    partial(op_rules.along, 1, None): "softmax log_softmax cumsum cumprod narrow",
    partial(op_rules.along, 1, -1): "glu",
    partial(op_rules.along, 2, None): "repeat_interleave roll",
    partial(op_rules.along, 2, 0): "split split_with_sizes chunk tensor_split",
    partial(op_rules.along, 2, 1): "normalize",
    partial(op_rules.along, 2, -1): "topk",
    partial(op_rules.reduction, 1): "sum mean var std amax amin max min argmax argmin logsumexp any all unbind select",
    partial(op_rules.reduction, 2): "norm linalg_norm linalg_vector_norm",
    op_rules.pad: "pad",
    op_rules.embedding: "embedding",
    op_rules.matmul: "matmul __matmul__ mm bmm",
    op_rules.addmm: "addmm",
    op_rules.einsum: "einsum",
    op_rules.conv1d: "conv1d",
    op_rules.cross_entropy: "cross_entropy nll_loss",
    view_rules.reshape: "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze",
    view_rules.permute: "permute transpose swapaxes swapdims movedim moveaxis t T mT",
    view_rules.expand: "expand expand_as broadcast_to",
    view_rules.repeat: "repeat tile",
    view_rules.join: "cat concat concatenate stack",
    view_rules.getitem: "__getitem__",
    view_rules.setitem: "__setitem__",
    sdpa.attention: "scaled_dot_product_attention",
    sdpa.multi_head_attention: "multi_head_attention_forward",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


@cache
def _rule(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    bare = name.strip("_")
    packet = getattr(torch.ops.aten, bare, None)
    overloads: list[str] = getattr(packet, "overloads", list)()
    tagged = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
    # torch tags these too, though they compare whole tensors, read a number or draw random ones.
    unlike = name in ("equal", "__bool__", "__int__", "__float__", "__complex__") or bare == "rrelu"
    return op_rules.pointwise if (tagged or _RULES.get(bare) is op_rules.pointwise) and not unlike else None


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    call = Call(func, func.__self__.__name__ if name == "__get__" else name, tuple(args), kwargs)
    if func is torch.autograd.backward and in_backward():
        return _backward(call)
    # A hand-written backward is given gradients of the rank's own tokens, and so needs the same of what it saved.
    if (function := custom_function()) and function[1]:
        return call.raw()
    if hides_inputs():
        refuse_hidden_inputs(call.shards[0].place.run)
    source = getattr(func, "__module__", None) or "torch"
    is_torchs = source.partition(".")[0] == "torch" and not source.startswith("torch._ops")
    rule = _rule(call.name) if is_torchs and kwargs.get("out") is None else None
    if rule is not None:
        try:
            return rule(call)
        except NeedsWholeError:
            pass
    return call.gathering()
