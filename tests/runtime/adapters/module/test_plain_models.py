"""A plain module that calls `F.scaled_dot_product_attention` is split with no edit, and matches one process."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import planner
import runtime
from tests.support.grids import STRATEGIES, degree
from tests.support.observer import Observer
from tests.support.plain_models import (
    HEADS,
    TEXT,
    VOCABULARY,
    WIDTH,
    CausalConvolution,
    Decoder,
    assert_close,
    assert_same_gradients,
    causal,
    compare,
    objective,
    pair,
    plan_for,
    sinusoids,
    token_ids,
)
from tests.support.spies import computed_pairs

sdpa = F.scaled_dot_product_attention
BLOCKS = {"modules": "blocks.*"}


def split_step(strategy, text, tokens):
    topology = {"strategy": strategy, "ulysses": degree(strategy, dist.get_world_size())}
    model, reference = pair(Decoder(), plan_for(text, topology=topology))
    seen = []
    model.blocks[1].mlp.register_forward_pre_hook(Observer(lambda _, args: seen.append(args[0].shape[1])))
    ids = token_ids(2, tokens)
    pairs, gathers = compare(model, reference, ids, labels=ids.roll(1).masked_fill(ids == 3, -100))
    assert not gathers
    assert list(model.state_dict()) == list(reference.state_dict())
    with torch.inference_mode():
        assert_close(model.eval()(ids[:1, 1:] if tokens > 1 else ids), reference(ids[:1, 1:] if tokens > 1 else ids))
    # A rank without tokens runs its regions on a filler.
    return seen[0] * (dist.get_rank() < tokens), pairs


@pytest.mark.parametrize("text", [None, BLOCKS])
@pytest.mark.parametrize(
    ("cp", "strategy", "tokens"),
    [*((4, s, 23) for s in STRATEGIES), (2, "auto", WIDTH), (3, "ring", 23), (4, "ring", 3), (3, "ulysses", 1)],
)
def test_a_decoder_matches_one_process_and_is_split(ranks, cp, strategy, tokens, text):
    seen, pairs = zip(*ranks(cp).run(split_step, strategy, text, tokens), strict=True)
    assert sum(seen) == tokens
    assert max(seen) <= tokens // cp + 2
    assert sum(pairs) == 2 * 2 * HEADS * tokens * (tokens + 1) // 2 > max(pairs)


def linear_work():
    counts = []
    for model in pair(Decoder()):
        with FlopCounterMode(display=False) as counter:
            model(token_ids(2, 32))
        counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    return counts


def test_each_rank_does_its_share_of_the_linear_layers(ranks):
    assert all(4 * own == whole for own, whole in ranks(4).run(linear_work))


def distances(q):
    return torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])


def rotary(module, q, k, v):
    angles = sinusoids(64, 3).repeat(1, 2)[: q.size(-2)]
    q, k = (x * angles.cos() + torch.cat([-x[..., 3:], x[..., :3]], -1) * angles.sin() for x in (q, k))
    return causal(module, q, k, v)


def complex_rotary(module, q, k, v):
    turns = torch.polar(torch.ones(1).double(), sinusoids(q.shape[2], 3))
    q, k = (torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2).contiguous()) * turns for x in (q, k))
    return causal(module, *(torch.view_as_real(x).flatten(3) for x in (q, k)), v)


def rotary_in_place(module, q, k, v):
    turned = torch.empty_like(q)
    turned[..., 0::2], turned[..., 1::2] = q[..., 1::2] * sinusoids(q.shape[2], 3).cos(), q[..., 0::2]
    return causal(module, turned.mul_(2), k, v)


def repeated_heads(module, q, k, v):
    rows, heads, tokens, dim = k.shape
    k = k[:, :, None].expand(rows, heads, 2, tokens, dim).reshape(rows, 2 * heads, tokens, dim)
    return causal(module, q, k, v.repeat_interleave(2, dim=1))


def heads_in_the_batch(module, q, k, v):
    return causal(module, *(x.flatten(0, 1) for x in (q, k, v))).view_as(q)


def with_mask(mask):
    return lambda module, q, k, v: sdpa(q, k, v, attn_mask=mask(module, distances(q)))


def hiding(bias, gap, low=-torch.inf):
    return bias.double().masked_fill(gap < 0, low)


FULL = {"mask": "full"}
ATTENTION = {
    "rotary from the length": (rotary, {}),
    "complex rotary": (complex_rotary, {}),
    "rotary in place": (rotary_in_place, {}),
    "scale from the length": (lambda m, q, k, v: sdpa(q, k, v, None, 0.0, True, scale=1 / math.log(q.shape[2])), {}),
    "grouped heads": (lambda m, q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True), {"kv_heads": 2}),
    "repeated heads": (repeated_heads, {}),
    "heads in the batch": (heads_in_the_batch, {}),
    "five dims": (lambda m, *qkv: causal(m, *(x.unflatten(1, (2, 2)) for x in qkv)).flatten(1, 2), {}),
    "keywords": (lambda m, q, k, v: sdpa(query=q, key=k, value=v), FULL),
    "bool mask": (with_mask(lambda m, gap: gap >= 0), {}),
    "bool mask, general": (with_mask(lambda m, gap: gap % 3 == 0), {"mask": "general"}),
    "window": (with_mask(lambda m, gap: (gap >= 0) & (gap < 4)), {"window": 4}),
    "mask for each head": (with_mask(lambda m, gap: gap % torch.arange(1, 5)[:, None, None] == 0), FULL),
    "mask of -inf": (with_mask(lambda m, gap: hiding(0 * gap, gap)), {}),
    "mask of the least float": (with_mask(lambda m, gap: hiding(0 * gap, gap, torch.finfo().min)), {}),
    "alibi": (with_mask(lambda m, gap: hiding(-gap / torch.arange(1, 5)[:, None, None], gap)), {}),
    "learned bias": (with_mask(lambda m, gap: m.table[:, gap.clamp(-4, 4) + 4]), FULL),
}


def attention_step(name):
    attend, layer = ATTENTION[name]
    kv_heads = 2 if name in ("grouped heads", "repeated heads") else HEADS
    ids = token_ids(2, 23)
    return compare(*pair(Decoder(attend, kv_heads=kv_heads), plan_for(layer=layer)), ids, ids)


@pytest.mark.parametrize("name", ATTENTION)
def test_each_way_to_call_attention_is_split_and_gathers_nothing(ranks, name):
    pairs, gathers = zip(*ranks(3).run(attention_step, name), strict=True)
    assert 0 < max(pairs) < 0.5 * sum(pairs)
    assert not any(gathers)


def banded_step():
    ids, attend = token_ids(1, 64), with_mask(lambda m, gap: gap.abs() < 3)
    return compare(*pair(Decoder(attend), plan_for(layer=FULL)), ids, ids)[0]


def test_the_empty_blocks_of_a_models_mask_are_not_computed(ranks):
    assert sum(ranks(2).run(banded_step)) <= 2 * HEADS * 64 * 12


class ScaledSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.sin() * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * x.cos() * weight, (gradient * x.sin()).sum((0, 1))


def experts(block, x):
    flat = x.view(-1, WIDTH)
    chosen, out = flat.softmax(-1).topk(1).indices[:, 0] % 2, torch.zeros_like(flat)
    for number, expert in enumerate((block.mlp, block.norm)):
        out[chosen == number] += expert(flat[chosen == number])
    return out.view_as(x)


def assigned(block, x):
    x = x.clone()
    x[:, 1:] = x[:, :-1].tanh()
    return x


def zeroed(block, x):
    x = x.clone()
    x[:, :3].zero_()
    return x


def stale_view(block, x):
    y = x.clone()
    first = y[:, :1]
    y.mul_(2)
    return y + first


class RunningSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(1).cumsum(1).flip(1)


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def written_through_unbind(block, x):
    x = x.clone()
    x.detach().unbind(1)[3].zero_()
    return x


ON_EACH_TOKEN = {
    "a write to some tokens": zeroed,
    "a backward that reads all tokens": lambda b, x: NormalisedGradient.apply(x),
    "rms": lambda b, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1) + F.rms_norm(x, (WIDTH,)),
    "einsum": lambda b, x: (
        torch.einsum("...i,oi->...o", x, b.mlp[0].weight) + torch.einsum("btc,bt->btc", x, x[..., 0])
    ),
    "matmul": lambda b, x: x @ b.mlp[0].weight.T + (b.mlp[0].weight @ x.transpose(1, 2)).permute(0, 2, 1),
    "gates": lambda b, x: F.glu(x.repeat(1, 1, 2)),
    "flat": lambda b, x: b.mlp(x.transpose(0, 1).reshape(-1, WIDTH)).view(x.size(1), -1, WIDTH).movedim(0, 1),
    "where": lambda b, x: torch.where(x > 0, 1 - x, F.silu(x) / x.shape[1]).clamp(-2, 2) - x.max(2).values[..., None],
    "stack": lambda b, x: sum(torch.stack([x, F.pad(x, (1, -1))]).unbind()),
    "addmm": lambda b, x: torch.addmm(b.norm.bias, x.view(-1, WIDTH), b.mlp[0].weight).view(x.shape),
    "contiguous": lambda b, x: x if x.is_contiguous() else x.contiguous(),
    "autograd function": lambda b, x: ScaledSine.apply(x, b.norm.weight),
    "conv of one token": lambda b, x: F.conv1d(x.mT, b.mlp[0].weight[..., None]).mT,
}
ACROSS_TOKENS = {
    "mean": lambda b, x: x - x.mean(1, keepdim=True),
    "shift": lambda b, x: x + torch.cat([x[:, :1], x[:, :-1]], 1),
    "pad": lambda b, x: x + F.pad(x, (0, 0, 1, -1)),
    "roll": lambda b, x: x.roll(1, 1) + x.flip(1) + x.cumsum(1) + x.softmax(1),
    "fourier": lambda b, x: torch.fft.fft(x, dim=1).real / 9,
    "linear attention": lambda b, x: x @ (x.mT @ x) / 999,
    "experts": experts,
    "assignment": assigned,
    "a view that a later write changes": stale_view,
    "a write to a gathered view": written_through_unbind,
    "autograd function over tokens": lambda b, x: RunningSum.apply(x),
}


def between_step(name, tokens):
    ids = token_ids(2, tokens)
    return compare(*pair(Decoder(between=(ON_EACH_TOKEN | ACROSS_TOKENS)[name])), ids, ids)[1]


@pytest.mark.parametrize("tokens", [2, 13])
@pytest.mark.parametrize("name", ON_EACH_TOKEN)
def test_code_that_treats_each_token_alone_stays_on_the_shard(ranks, name, tokens):
    assert ranks(3).run(between_step, name, tokens) == [[]] * 3


@pytest.mark.parametrize("name", ACROSS_TOKENS)
def test_code_that_mixes_tokens_is_right_and_reported_once(ranks, name):
    for [warning] in ranks(3).run(between_step, name, 13):
        assert "blocks.0 (Block)" in warning


@dataclasses.dataclass
class Output:
    hidden: list


HEADS_AND_LOSSES = {
    "label shift": lambda m, x, y: F.cross_entropy(m.head(x)[:, :-1].reshape(-1, VOCABULARY), y[:, 1:].flatten()),
    "classes in dim 1": lambda m, x, y: F.cross_entropy(m.head(x).mT, y, label_smoothing=0.1, reduction="sum"),
    "loss of each token": lambda m, x, y: F.nll_loss(m.head(x).log_softmax(-1).mT, y, reduction="none"),
    "class weights": lambda m, x, y: F.cross_entropy(m.head(x).mT, y, weight=torch.arange(VOCABULARY).double()),
    "mean squared error": lambda m, x, y: F.mse_loss(x[..., 0], y.double()),
    "pooling": lambda m, x, y: {"mean": m.head(x.sum(1) / x.shape[1]), "ends": [m.head(x[:, 0]), x[:, [-1], :]]},
}


def head_step(name, text):
    ids = token_ids(2, 13)
    return compare(*pair(Decoder(finish=HEADS_AND_LOSSES[name]), plan_for(text)), ids, ids.flip(1))[1]


@pytest.mark.parametrize("text", [None, BLOCKS])
@pytest.mark.parametrize("name", HEADS_AND_LOSSES)
def test_losses_and_heads_see_the_whole_sequence(ranks, name, text):
    assert ranks(3).run(head_step, name, text) == [[]] * 3


def dataclass_step():
    model, reference = pair(Decoder(finish=lambda m, x, y: Output([x])))
    ids = token_ids(2, 13)
    assert_close(model(ids, ids).hidden, reference(ids, ids).hidden)


def test_outputs_come_back_whole_inside_a_dataclass(ranks):
    ranks(2).run(dataclass_step)


def checkpointed_steps(reentrant, inside, text, keep):
    def attend(module, *operands):
        return checkpoint(rotary, None, *operands, use_reentrant=reentrant)

    model = Decoder(attend) if inside else Decoder(rotary, reentrant=reentrant)
    model, reference = pair(model, plan_for(text, topology={"keep_attention": keep}))
    batches = [token_ids(2, 13), token_ids(1, 21, seed=1)]
    for each in (reference, model):
        losses = [each(ids, ids)[1] for ids in batches]
        with computed_pairs() as recomputed:
            for loss in losses:
                loss.backward()
    assert_same_gradients(model, reference)
    return sum(recomputed)


@pytest.mark.parametrize("text", [None, BLOCKS])
@pytest.mark.parametrize(("inside", "keep"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_recomputation_finds_its_own_batch(ranks, reentrant, inside, keep, text):
    recomputed = ranks(3).run(checkpointed_steps, reentrant, inside, text, keep)
    assert sum(recomputed) == (0 if keep else 2 * HEADS * (13 * 14 + 21 * 11))


def offloaded_step(reentrant, nested):
    def attend(module, *operands):
        return checkpoint(causal, None, *operands, use_reentrant=False) if nested else causal(module, *operands)

    ids = token_ids(2, 13)
    with torch.autograd.graph.save_on_cpu():
        return compare(*pair(Decoder(attend, reentrant=reentrant)), ids, ids)


@pytest.mark.parametrize(("reentrant", "nested"), [(None, False), (False, False), (True, False), (False, True)])
def test_offloaded_and_nested_checkpoints_stay_split(ranks, reentrant, nested):
    pairs, gathers = zip(*ranks(2).run(offloaded_step, reentrant, nested), strict=True)
    assert sum(pairs) == 2 * 2 * HEADS * 13 * 7 > max(pairs)
    assert not any(gathers)


def unnamed_convolution_step():
    ids = token_ids(2, 13)
    return compare(*pair(Decoder(mixer=CausalConvolution)), ids, ids)[1]


def test_a_convolution_that_the_spec_does_not_name_is_gathered_with_a_warning(ranks):
    for [warning] in ranks(2).run(unnamed_convolution_step):
        assert "convolution in blocks.0.mixer.convolution (Conv1d)" in warning


def packed_step(rows, marker, mixer):
    plan = plan_for({"gather": "blocks.*.mixer"} if mixer else None)
    model = Decoder(mixer=CausalConvolution if mixer else None, reentrant=False)
    model, reference = pair(model, plan.bind({"text": rows}) if marker == "plan" else plan)
    ids = token_ids(len(rows), sum(rows[0]))
    restarting = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows])
    positions = restarting if marker == "position_ids" else torch.arange(ids.shape[1]).expand_as(ids)
    logits = model(ids, position_ids=positions)
    alone = [
        torch.cat([reference(i[None], position_ids=p)[0] for i, p in zip(own.split(row), at.split(row), strict=True)])
        for own, at, row in zip(ids, positions, rows, strict=True)
    ]
    assert_close(logits, torch.stack(alone))
    objective(logits).backward()
    objective(torch.stack(alone)).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("mixer", [False, True])
@pytest.mark.parametrize("marker", ["position_ids", "plan"])
@pytest.mark.parametrize("rows", [[[5, 8, 3]], [[5, 8, 3], [16]], [[1, 1]]])
def test_packed_documents_equal_each_run_alone(ranks, rows, marker, mixer):
    ranks(3).run(packed_step, rows, marker, mixer)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


def mixer_step(mixer, pattern):
    ids = token_ids(2, 13)
    return compare(*pair(Decoder(mixer=mixer, reentrant=True), plan_for({"gather": pattern})), ids, ids)[1]


@pytest.mark.parametrize(("mixer", "pattern"), [(CausalConvolution, "blocks.*.mixer"), (Recurrent, "*.*.*.gru")])
def test_a_named_mixer_gets_the_whole_sequence(ranks, mixer, pattern):
    assert ranks(3).run(mixer_step, mixer, pattern) == [[]] * 3


class Translator(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.tokens, self.batch_first = nn.Embedding(VOCABULARY, WIDTH), batch_first
        self.layers = nn.Transformer(WIDTH, HEADS, 1, 1, 32, dropout=0.0, batch_first=batch_first)
        self.layers.encoder.use_nested_tensor = False

    def forward(self, source, ids, source_mask=None):
        x, y = (self.tokens(i) if self.batch_first else self.tokens(i).transpose(0, 1) for i in (source, ids))
        later = nn.Transformer.generate_square_subsequent_mask(ids.size(1), dtype=x.dtype)
        padding = source == 0 if source_mask is None else source_mask
        return self.layers(x, y, tgt_mask=later, src_key_padding_mask=padding, memory_key_padding_mask=padding)


def translator_step(batch_first, source_length, named):
    kinds = {
        "encoder": {"sequence": "source", "mask": "full", "modules": "layers.encoder.layers.*.self_attn"},
        "decoder": {"sequence": "text", "modules": "layers.decoder.layers.*.self_attn"},
        "cross": {"sequence": "text", "kv_sequence": "source", "modules": "layers.decoder.layers.*.multihead_attn"},
    }
    plan = plan_for(
        sequences={"text": {}, "source": {}},
        attention={name: kind | ({} if named else {"modules": None}) for name, kind in kinds.items()},
        tensors={"ids": TEXT, "source": {"dims": ["batch", "source"]}},
    )
    model, reference = pair(Translator(batch_first), plan)
    source, ids = token_ids(2, source_length, seed=1), token_ids(2, 13)
    source[1, -4:] = 0
    assert not compare(model, reference, source, ids)[1]
    expected = reference(source, ids, source == 0)
    with torch.no_grad():
        assert_close(model.eval()(source, ids, source == 0), expected)
    return sorted(runtime.kernels_used(plan))


@pytest.mark.parametrize(("batch_first", "source", "named"), [(True, 17, False), (False, 13, False), (True, 13, True)])
def test_torchs_own_transformer_with_cross_attention_and_padding(ranks, batch_first, source, named):
    assert ranks(3).run(translator_step, batch_first, source, named) == [["cross", "decoder", "encoder"]] * 3


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.summary = nn.Conv2d(3, WIDTH, 2, 2), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, image):
        x = torch.cat([self.summary.expand(len(image), -1, -1), self.patches(image).flatten(2).mT], 1)
        return (x + self.attention(x, x, x)[0])[:, 0]


def vision_step():
    model, reference = pair(Vision(), plan_for({"modules": "attention", "length": 17}, FULL, tensors={}))
    return compare(model, reference, torch.randn(2, 3, 8, 8).double())[0]


def test_a_sequence_that_begins_inside_the_model(ranks):
    assert ranks(2).run(vision_step) == [2 * HEADS * 17 * 9, 2 * HEADS * 17 * 8]


def dropout_step(reentrant, tokens):
    torch.manual_seed(dist.get_rank())
    masks = []

    def between(block, x):
        masks.append(F.dropout(torch.ones_like(x), 0.5))
        return x * masks[-1] * torch.rand(())

    model = Decoder(lambda m, q, k, v: sdpa(q, k, v, dropout_p=0.5, is_causal=True), between, reentrant=reentrant)
    model = pair(model, plan_for(tensors={"ids": {"dims": ["batch", "text", "channel"]}}))[0]
    ids = token_ids(1, tokens)

    def loss(step):
        torch.manual_seed(5 + dist.get_rank())
        return model(x + step * direction, ids)[1]

    x, direction = torch.randn(2, 1, tokens, WIDTH, generator=torch.Generator().manual_seed(0)).double()
    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (value := loss(step)).backward()
    slope = (loss(step + 1e-6) - loss(step - 1e-6)) / 2e-6
    assert abs(step.grad - slope) < 1e-6
    assert model(x, ids)[1] != model(x, ids)[1]
    return value.item(), repr(masks[0])


@pytest.mark.parametrize(("reentrant", "tokens"), [(None, 12), (False, 12), (True, 12), (False, 2)])
def test_dropout_differs_between_ranks_and_is_the_same_in_backward(ranks, reentrant, tokens):
    losses, masks = zip(*ranks(3).run(dropout_step, reentrant, tokens), strict=True)
    assert len(set(losses)) == 1
    assert len(set(masks)) == 3


def replicas_step():
    torch.manual_seed(dist.get_rank())
    plan = plan_for(topology={"cp": 2}, tensors={"ids": {"dims": ["batch", "text", "channel"]}})
    model = copy.deepcopy(runtime.apply(plan, Decoder().double()))
    torch.manual_seed(0)
    reference, replica = Decoder().double(), dist.get_rank() // 2
    inputs = [torch.randn(2, 9 + each, WIDTH, dtype=torch.float64, requires_grad=True) for each in range(2)]
    own = inputs[replica].detach().requires_grad_()
    model(own, token_ids(2, 9 + replica))[1].backward()
    (sum(reference(x, token_ids(2, x.shape[1]))[1] for x in inputs) / 2).backward()
    assert_same_gradients(model, reference)
    assert_close(own.grad, 2 * inputs[replica].grad)


def test_replicas_share_weights_and_average_gradients_as_in_data_parallelism(ranks):
    ranks(4).run(replicas_step)


def watched_step():
    model, reference = pair(Decoder())
    for each in (model, reference):
        kept = []
        each.blocks[0].register_forward_hook(lambda _, args, out, kept=kept: kept.append(out))
        each.blocks[1].register_full_backward_hook(lambda *_: None)
        (each(token_ids(2, 13)).sum() + kept[0].square().mean()).backward()
    assert_same_gradients(model, reference)


def test_an_activation_that_a_hook_kept_stands_for_the_whole_one(ranks):
    ranks(3).run(watched_step)


def autocast_step():
    torch.manual_seed(0)
    model, reference = (each.float() for each in pair(Decoder(reentrant=False)))
    ids, losses = token_ids(2, 23), []
    for each in (model, reference):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(each(ids, ids))
        losses[-1][1].backward()
    torch.testing.assert_close(*losses, rtol=0.05, atol=0.05)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert ours.grad is theirs.grad is None or (ours.grad - theirs.grad).norm() < 0.05 * theirs.grad.norm()


def test_autocast_keeps_the_dtypes_of_one_device(ranks):
    ranks(2).run(autocast_step)


def layout_step(layout, strategy):
    ids, attend = token_ids(2, 40), with_mask(lambda m, gap: (gap.abs() < 3) | (gap % 20 == 0))
    plan = plan_for({"layout": layout}, {"mask": "general"}, {"strategy": strategy})
    return compare(*pair(Decoder(attend, reentrant=False), plan), ids, ids)[0]


@pytest.mark.parametrize(("layout", "strategy"), [("balanced", "direct"), ("per_document", "ring")])
def test_a_models_mask_works_on_any_layout(ranks, layout, strategy):
    assert all(ranks(3).run(layout_step, layout, strategy))


def bound_mask_step():
    ids, gap = token_ids(2, 13), torch.arange(13)[:, None] - torch.arange(13)
    plan = plan_for().bind({"text": 13}, masks={"decoder": gap % 3 == 0})
    model, reference = pair(Decoder(), plan)
    for block in reference.blocks:
        block.attention.attend = with_mask(lambda m, gap: (gap >= 0) & (gap % 3 == 0))
    compare(model, reference, ids, ids)


def test_a_mask_that_is_bound_to_the_plan_joins_the_models_own(ranks):
    ranks(3).run(bound_mask_step)


class WithOptions(Decoder):
    def forward(self, **batch):
        return super().forward(batch["ids"], position_ids=torch.zeros(1, dtype=torch.long))


def listed_documents_step():
    model, reference = pair(WithOptions())
    ids = token_ids(1, 13)
    expected = torch.cat([reference(ids=document) for document in ids.split([4, 9], 1)], 1)
    assert_close(model(ids=ids, cu_seq_lens_q=torch.tensor([0, 4, 13])), expected)


def test_cu_seq_lens_q_marks_documents_among_loose_keywords(ranks):
    ranks(3).run(listed_documents_step)


def test_one_process_needs_no_launcher():
    spec = {"topology": {"cp": 1}, "attention": {"decoder": {}}, "tensors": {"ids": TEXT}}
    ids = token_ids(2, 13)
    assert compare(*pair(Decoder(rotary), planner.compile(spec)), ids, ids) == (2 * HEADS * 13 * 14, [])
