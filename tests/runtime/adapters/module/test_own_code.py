"""TorchScript, `flex_attention`, `torch.compile` and joined sequences in a plain model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.support.plain_models import HEADS, WIDTH, Decoder, compare, pair, plan_for, token_ids
from tests.support.spies import computed_pairs

IDS = token_ids(2, 13)


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / 2**0.5))


def scripted_step():
    scripted = torch.jit.script(gelu)
    models = pair(Decoder(between=lambda block, x: scripted(x), finish=lambda model, x, y: model.head(x[:, -1])))
    # TorchScript optimises a function after some calls.
    return [compare(*models, IDS, IDS)[1] for _ in range(3)]


def test_a_torchscript_function_and_the_last_token(ranks):
    assert ranks(3).run(scripted_step) == [[[]] * 3] * 3


class WithBlockPositions(Decoder):
    def forward(self, ids, block_position_ids, labels=None):
        return super().forward(ids) + block_position_ids[..., None]


def block_positions_step():
    return compare(*pair(WithBlockPositions()), IDS, torch.zeros_like(IDS))[0]


def test_another_argument_that_ends_in_position_ids_marks_no_documents(ranks):
    assert sum(ranks(3).run(block_positions_step)) == 2 * 2 * HEADS * 13 * 7


def flex_step(with_scores):
    def attend(module, q, k, v):
        mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 5), None, None, 13, 13, device="cpu")
        biased = (
            (lambda score, b, h, i, j: score.tanh() + module.table[h, (i - j).clamp(0, 8)]) if with_scores else None
        )
        return flex_attention(q, k, v, biased, mask)

    model, reference = (each.float() for each in pair(Decoder(attend)))
    # It has no backward on the CPU.
    with torch.no_grad(), computed_pairs() as pairs:
        torch.testing.assert_close(model(IDS), reference(IDS), rtol=1e-4, atol=1e-4)
    return sum(pairs)


@pytest.mark.parametrize("with_scores", [False, True])
def test_flex_attention_sees_whole_positions_and_its_mask_runs_the_plan(ranks, with_scores):
    pairs = ranks(2).run(flex_step, with_scores)
    assert with_scores or 0 < max(pairs) < 0.7 * sum(pairs)


class Joint(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))

    def forward(self, video, words):
        for block in self.blocks:
            q, k, v = block(torch.cat([words, video], 1)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            words, video = words + out[:, : words.shape[1]], video + out[:, words.shape[1] :]
        return video


def joint_step():
    plan = plan_for(layer={"mask": "full"}, tensors={"video": {"dims": ["batch", "text", "width"]}})
    models = pair(Joint(), plan)
    return [
        compare(*models, torch.randn(2, size, WIDTH).double(), torch.randn(2, 5, WIDTH).double()) for size in (21, 8)
    ]


def test_text_and_video_that_a_block_joins_are_split(ranks):
    for tokens, results in zip((26, 13), zip(*ranks(3).run(joint_step), strict=True), strict=True):
        pairs, gathers = zip(*results, strict=True)
        assert sum(pairs) == 2 * 2 * HEADS * tokens**2 > 2.5 * max(pairs)
        assert not any(gathers)


def shared_weight_step():
    def between(block, x):
        return torch.cat([block.mlp(torch.ones(2, 1, WIDTH).double()), x[:, :-1]], 1)

    compare(*pair(Decoder(between=between)), IDS, IDS)


def test_a_weight_that_a_region_and_replicated_code_both_use(ranks):
    ranks(2).run(shared_weight_step)


def compiled_step(part):
    (model, reference), graphs = pair(Decoder()), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    if part == "block":
        model.blocks[0].compile(backend=backend)
    if part == "wrapped block":
        model.blocks[0], reference.blocks[0] = (
            torch.compile(m.blocks[0], backend=b) for m, b in ((model, backend), (reference, "eager"))
        )
    if part == "region":
        model.blocks[0].mlp.compile(backend=backend)
    if part == "model":
        model.compile(backend=backend)
    if part == "function":
        model.blocks[0].between = torch.compile(lambda block, x: x + 0, backend=backend)
    assert not compare(model, reference, IDS, IDS)[1]
    return sum("linear" in str(graph.graph) for graph in graphs)


@pytest.mark.sweep
@pytest.mark.parametrize("part", ["model", "block", "wrapped block", "region", "function"])
def test_torch_compile_compiles_the_regions_and_leaves_shards_alone(ranks, part):
    assert [count > 0 for count in ranks(2).run(compiled_step, part)] == [part != "function"] * 2
