"""What the flags of MindSpeed and Megatron mean in a spec."""

from collections import Counter
from typing import Any

from planner.cli.megatron.flags import Flags
from planner.spec import values

_ALGORITHMS = {
    "megatron_cp_algo": "ring",
    "ulysses_cp_algo": "ulysses",
    "mamba_cp_algo": "ulysses",
    "hybrid_cp_algo": "hybrid",
    "kvallgather_cp_algo": "allgather",
    "adaptive_cp_algo": "direct",
    "hybrid_adaptive_cp_algo": "direct",
}
_COMM_TYPES = {
    "p2p": "ring",
    "a2a": "ulysses",
    "allgather": "allgather",
    "all_gather": "allgather",
    "a2a+p2p": "hybrid",
}
_ALGORITHM, _DEGREE, _WINDOW = "--context-parallel-algo", "--ulysses-degree-in-cp", "--cp-window-size"
_COMM_TYPE, _HIERARCHY = "--cp-comm-type", "--hierarchical-context-parallel-sizes"
_MASK, _OLDER_MASK = "--attention-mask-type", "--cp-attention-mask-type"
_MINDSPEED_ONLY = (_ALGORITHM, _DEGREE, _WINDOW, _MASK, _OLDER_MASK, "--use-cp-send-recv-overlap")
_RANKS, _SIZE = values.whole(1, values.MAX_RANKS), values.whole(1, 1 << 16)


def translate(flags: Flags) -> tuple[dict[str, Any], list[str]]:
    """The keys of the spec, and remarks on the flags that need none."""
    cp = flags.value("--context-parallel-size", _RANKS, needed=True) or 1
    layer, packed, remarks = _attention(flags), flags.switch("--reset-attention-mask"), []
    strategies, ulysses = _strategies(flags, cp, layer["layers"])
    layer_counts = Counter(strategies)
    topology = {
        "cp": cp,
        "strategy": strategies[0] if len(layer_counts) == 1 else None,
        "ulysses": ulysses,
        "inner_ring": _inner_ring(flags, cp, set(layer_counts)),
        "tp": flags.value("--tensor-model-parallel-size", _RANKS),
    }
    attention = {"decoder": layer}
    if len(layer_counts) > 1:
        attention = {
            f"decoder_{strategy}": layer | {"layers": count, "strategy": strategy}
            for strategy, count in layer_counts.items()
        }
        for strategy in layer_counts:
            numbers = ", ".join(str(index) for index, each in enumerate(strategies) if each == strategy)
            remarks.append(f'Pass name="decoder_{strategy}" to runtime.attention in layers {numbers}.')
    by_megatron = _is_megatron(flags)
    if by_megatron is not None:
        remarks.append(f"Read as {'Megatron' if by_megatron else 'MindSpeed'}'s flags: the layout is the one it cuts.")
    if packed:
        remarks.append("--reset-attention-mask: mark each batch's documents with position_ids, or give them to bind.")
    if packed and layer["mask"] == "general":
        remarks.append("If the general mask only keeps causal documents apart, use `mask: causal`, which does that.")
    if flags.switch("--use-cp-send-recv-overlap"):
        remarks.append("--use-cp-send-recv-overlap: transfers always overlap with attention.")
    text = {
        "length": flags.value("--seq-length", values.whole(1, values.MAX_TOKENS)),
        "layout": _layout(flags, set(layer_counts), layer["mask"], packed=packed),
    }
    spec = {
        "dtype": _dtype(flags, shapes_given=layer["heads"] is not None),
        "batch": flags.value("--micro-batch-size", _SIZE),
        "topology": topology,
        "sequences": {"text": text},
        "attention": attention,
        "loss": {"reduction": "sample_mean"} if flags.switch("--calculate-per-sample-loss") else None,
    }
    return _without_blanks(spec), remarks


def _attention(flags: Flags) -> dict[str, Any]:
    heads, hidden = flags.value("--num-attention-heads", _SIZE), flags.value("--hidden-size", values.whole(1, 1 << 32))
    head_dim, kv_heads = flags.value("--kv-channels", _SIZE), None
    if "--kv-channels" not in flags and heads and hidden:
        if hidden % heads:
            raise flags.error("--hidden-size", f"is {hidden}, which {heads} heads do not divide. Add --kv-channels.")
        head_dim = hidden // heads
    if flags.switch("--group-query-attention"):
        kv_heads = flags.value("--num-query-groups", _SIZE) if "--num-query-groups" in flags else 1
    else:
        flags.leave("--num-query-groups", "It has no effect without --group-query-attention.")
    if _MASK in flags:
        flags.leave(_OLDER_MASK, f"{_MASK} takes its place.")
    mask = flags.value(_MASK if _MASK in flags else _OLDER_MASK, values.choice(("causal", "general", "full")))
    layers = flags.value("--num-layers", _SIZE)
    return {"layers": layers, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "mask": mask or "causal"}


def _strategies(flags: Flags, cp: int, layers: int | None) -> tuple[list[str], int | None]:
    """One for all layers or one for each, and the all-to-all degree where the strategy leaves it open."""
    if _ALGORITHM in flags or _COMM_TYPE not in flags:
        for name in (_COMM_TYPE, _HIERARCHY):
            flags.leave(name, f"{_ALGORITHM} decides." if _ALGORITHM in flags else f"It needs {_COMM_TYPE} a2a+p2p.")
        return _of_mindspeed(flags, cp)
    flags.leave(_DEGREE, f"{_COMM_TYPE} decides.")
    found = flags.values(_COMM_TYPE, values.choice(tuple(_COMM_TYPES)))
    strategies = [_COMM_TYPES[each] for each in found] if found else ["auto"]
    if len(strategies) > 1 and layers not in (None, len(strategies)):
        raise flags.error(_COMM_TYPE, f"has {len(strategies)} values for {layers} layers. Give one, or one for each.")
    if "hybrid" not in strategies or cp == 1:
        flags.leave(_HIERARCHY, f"It has an effect only with {_COMM_TYPE} a2a+p2p on several ranks.")
        return strategies, None
    if _HIERARCHY not in flags:
        raise flags.error(_COMM_TYPE, f"is a2a+p2p, which needs {_HIERARCHY}. Add it.")
    sizes = flags.values(_HIERARCHY, _RANKS)
    if sizes is not None and (len(sizes) != 2 or sizes[0] * sizes[1] != cp):
        raise flags.error(_HIERARCHY, f"must be the a2a size and the p2p size, whose product is the CP size ({cp}).")
    return strategies, sizes[0] if sizes else None


def _of_mindspeed(flags: Flags, cp: int) -> tuple[list[str], int | None]:
    algorithm = (
        flags.value(_ALGORITHM, values.choice(tuple(_ALGORITHMS))) if _ALGORITHM in flags else "megatron_cp_algo"
    )
    strategy = _ALGORITHMS[algorithm] if algorithm else "auto"
    if not str(algorithm).startswith("hybrid") or cp == 1:
        flags.leave(_DEGREE, "It has an effect only with a hybrid algorithm on several ranks.")
        return [strategy], None
    if _DEGREE not in flags:
        raise flags.error(_ALGORITHM, f"is {algorithm}, which needs {_DEGREE}. Add it.")
    degree = flags.value(_DEGREE, _RANKS)
    if degree and cp % degree:
        raise flags.error(_DEGREE, f"is {degree}, which does not divide the CP size ({cp}). Use a divisor.")
    return [strategy], degree


def _inner_ring(flags: Flags, cp: int, strategies: set[str]) -> int | None:
    size = flags.value(_WINDOW, _RANKS)
    if size in (None, 1):
        return None
    if cp == 1 or strategies.isdisjoint({"ring", "hybrid"}):
        flags.leave(_WINDOW, "It has an effect only on a ring of several ranks.")
        return None
    return size


def _is_megatron(flags: Flags) -> bool | None:
    """Whether a launch is Megatron's or MindSpeed's. None where no flag says, and then both cut the tokens alike."""
    if any(name in flags for name in _MINDSPEED_ONLY):
        return False
    return True if _COMM_TYPE in flags else None


def _layout(flags: Flags, strategies: set[str], mask: str, *, packed: bool) -> str:
    """Megatron cuts a zigzag over all ranks, whatever travels. MindSpeed's cut follows its algorithm and mask."""
    if _ALGORITHM not in flags:
        # MindSpeed's default algorithm cuts as Megatron does, whatever --cp-comm-type says.
        if mask != "causal":
            return "contiguous"
        return "megatron" if strategies & {"hybrid", "auto"} else "zigzag"
    if strategies == {"auto"}:
        return "auto"
    if strategies == {"direct"}:
        return "balanced"
    if strategies == {"allgather"}:
        return "contiguous" if packed else "zigzag"
    return "contiguous" if mask != "causal" or strategies == {"ulysses"} else "zigzag"


def _dtype(flags: Flags, *, shapes_given: bool) -> str | None:
    named = [dtype for name, dtype in (("--bf16", "bfloat16"), ("--fp16", "float16")) if flags.switch(name)]
    if len(named) > 1:
        raise flags.error("--fp16", "stands beside --bf16. Keep one of them.")
    is_default = shapes_given and "--bf16" not in flags and "--fp16" not in flags
    return named[0] if named else "float32" if is_default else None


def _without_blanks(section: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_blanks(x) if isinstance(x, dict) else x for key, x in section.items() if x is not None}
