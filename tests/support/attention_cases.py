"""One description of an attention problem, and its comparison with the oracle on real ranks."""

import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import planner
import runtime
from planner.plan import compiled_of
from tests.support.oracle import dense_attention, dense_mask
from tests.support.spies import computed_pairs, sent_bytes

TO_ORDER = {"bhsd": (0, 1, 2, 3), "bshd": (0, 2, 1, 3), "sbhd": (2, 0, 1, 3)}


class RelativeBias(nn.Module):
    def __init__(self, heads, generator):
        super().__init__()
        self.table = nn.Parameter(torch.randn(heads, 9, dtype=torch.float64, generator=generator))

    def forward(self, queries, keys):
        return self.table[:, (queries[:, None] - keys).clamp(-4, 4) + 4]


@dataclass(frozen=True)
class Case:
    """rows: document lengths for each row. kv_rows: those of the keys, for cross-attention.

    general: a random mask given to `bind`, to `attention`, or to `both`.
    bias: `dense` or `module`, which are learned, or `fixed`.
    """

    cp: int = 2
    strategy: str = "ring"
    layout: str = "zigzag"
    ulysses: int | None = None
    rows: tuple = ((16,),)
    kv_rows: tuple | None = None
    kv_layout: str = "contiguous"
    padding: str | None = None
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 8
    value_dim: int = 8
    mask: str = "causal"
    window: int | None = None
    chunk: int | None = None
    prefix: int | None = None
    general: str | None = None
    bias: str | None = None
    sinks: bool = False
    softcap: float | None = None
    scale: float | None = None
    order: str = "bhsd"
    keep: bool = False
    dtype: str = "float64"
    device: str = "cpu"
    topology: dict = field(default_factory=dict)
    seed: int = 0
    head_rounds: int = 1

    @property
    def length(self):
        return max(map(sum, self.rows))

    @property
    def kv_length(self):
        return max(map(sum, self.kv_rows or self.rows))

    def spec(self):
        def sequence(rows, layout):
            return {"documents": [list(row) for row in rows], "padding": self.padding, "layout": layout}

        sequences = {"text": sequence(self.rows, self.layout) | {"prefix": self.prefix}}
        if self.kv_rows:
            sequences["memory"] = sequence(self.kv_rows, self.kv_layout)
        keys = ("heads", "kv_heads", "head_dim", "value_dim", "mask", "window", "chunk")
        layer = {key: getattr(self, key) for key in keys} | {"sequence": "text", "kv_sequence": [*sequences][-1]}
        return {
            "dtype": self.dtype,
            "topology": {"cp": self.cp, "ulysses": self.ulysses, "timeout": 120, **self.topology},
            "sequences": sequences,
            "attention": {"decoder": layer | {"strategy": self.strategy}},
            "memory": {"head_rounds": self.head_rounds},
        }

    def visible(self):
        if self.kv_rows is None:
            options = {key: getattr(self, key) for key in ("mask", "window", "chunk", "padding", "prefix")}
            return dense_mask(self.rows, self.length, **options)
        assert (self.mask, self.window) == ("full", None)

        def numbers(rows, length, blank):
            flat = [[n for n, size in enumerate(row) for _ in range(size)] for row in rows]
            pads = [[blank] * (length - len(row)) for row in flat]
            return torch.tensor([p + r if self.padding == "left" else r + p for r, p in zip(flat, pads, strict=True)])

        queries, keys = numbers(self.rows, self.length, -1), numbers(self.kv_rows, self.kv_length, -2)
        return queries[:, None, :, None] == keys[:, None, None, :]


def differences(case):
    """On one rank: the largest error of each result against the oracle, and what the rank computed and sent."""
    generator = torch.Generator().manual_seed(case.seed)
    dtype, batch = getattr(torch, case.dtype), len(case.rows)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).double()

    def blocky(*leading):
        coarse = torch.rand(*leading, case.length // 5 + 1, case.kv_length // 5 + 1, generator=generator)
        level = coarse.repeat_interleave(5, -2).repeat_interleave(5, -1)[..., : case.length, : case.kv_length]
        return torch.rand(level.shape, generator=generator) < 3 * level - 1

    whole = {
        "q": normal(batch, case.heads, case.length, case.head_dim),
        "k": normal(batch, case.kv_heads, case.kv_length, case.head_dim),
        "v": normal(batch, case.kv_heads, case.kv_length, case.value_dim),
    }
    dout = normal(batch, case.heads, case.length, case.value_dim)
    plan, visible = planner.compile(case.spec()), case.visible()
    options = {"scale": case.scale, "softcap": case.softcap}
    extra = {}
    if case.general in ("bind", "both"):
        planned = blocky(batch, 1) if case.seed % 2 else blocky()
        plan, visible = plan.bind({}, masks={"decoder": planned}), visible & planned
    if case.general in ("attention", "both"):
        extra["mask"] = blocky(1, case.heads) if case.seed % 2 else blocky()
        visible = visible & extra["mask"]
    if case.sinks:
        whole["sinks"] = normal(case.heads)
    if case.bias in ("dense", "fixed"):
        whole["bias"] = normal(batch if case.seed % 2 else 1, case.heads, case.length, case.kv_length)
    if case.bias == "module":
        extra["bias"] = RelativeBias(case.heads, generator)
        whole["bias"] = extra["bias"].table.detach().clone()
    learned = [name for name in whole if (name, case.bias) != ("bias", "fixed")]

    exact = {name: tensor.clone().requires_grad_(name in learned) for name, tensor in whole.items()}
    bias = exact.get("bias")
    if case.bias == "module":
        bias = bias[:, (torch.arange(case.length)[:, None] - torch.arange(case.kv_length)).clamp(-4, 4) + 4]
    expected = dense_attention(*(exact[n] for n in "qkv"), visible, bias=bias, sinks=exact.get("sinks"), **options)
    expected.backward(dout)

    ours = {name: t.to(case.device, dtype, copy=True).requires_grad_(name in learned) for name, t in whole.items()}
    extra = {name: value.to(case.device) for name, value in extra.items()}
    if case.bias == "module":
        ours["bias"] = extra["bias"].table
    extra = {name: ours[name] for name in ("sinks", "bias") if name in ours} | extra
    sequences = {"q": "text", "k": "memory" if case.kv_rows else "text"}
    local = [runtime.shard(plan, ours[n], 2, sequence=sequences.get(n, sequences["k"])) for n in "qkv"]
    keep = {} if case.keep else None

    def layer(*tensors):
        if case.order == "thd":
            packed = [tensor[0].transpose(0, 1) for tensor in tensors]
            return runtime.attention(plan, *packed, order="thd", keep=keep, **options, **extra).transpose(0, 1)[None]
        ordered = [tensor.permute(TO_ORDER[case.order]) for tensor in tensors]
        out = runtime.attention(plan, *ordered, order=case.order, keep=keep, **options, **extra)
        return out.movedim((0, 1, 2, 3), TO_ORDER[case.order])

    with warnings.catch_warnings(), computed_pairs() as pairs, sent_bytes() as forward_bytes:
        if case.softcap or case.bias:
            warnings.simplefilter("ignore")
        out = checkpoint(layer, *local, use_reentrant=False) if case.keep else layer(*local)
    with sent_bytes() as backward_bytes:
        out.backward(runtime.shard(plan, dout.to(case.device, dtype), 2, sequence="text"))

    results = {"out": (runtime.gather(plan, out.detach(), 2, sequence="text").cpu(), expected.detach())}
    for name in learned:
        total = ours[name].grad.to("cpu", torch.float64).contiguous()
        if dist.is_initialized():
            dist.all_reduce(total)
        results[f"d{name}"] = (total, exact[name].grad)
    return {
        "errors": {name: float((got - want).abs().max()) for name, (got, want) in results.items()},
        "pairs": sum(pairs),
        "visible": int(visible.expand(batch, case.heads, -1, -1).sum()),
        "forward_bytes": sum(forward_bytes),
        "backward_bytes": sum(backward_bytes),
        "steps": [step.name for step in compiled_of(plan).schedule("decoder").forward.steps],
        "tokens": local[0].shape[2],
        "kernels": runtime.kernels_used(plan).get("decoder", {}),
    }


def check(pool, case, tolerance=1e-9):
    """Every rank has the oracle's output and gradients, and between them they did the work once."""
    results = pool.run(differences, case)
    for result in results:
        assert all(error <= tolerance for error in result["errors"].values()), result["errors"]
    assert sum(result["tokens"] for result in results) == case.length
    if case.general is None:
        assert sum(result["pairs"] for result in results) == results[0]["visible"]
    return results
