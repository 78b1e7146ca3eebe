"""CPU implementations of torch_npu's fusion attention and of its merge.

npu_schemas.txt has the schemas of torch-npu 2.11 to 2.14. Under torch 2.7 those of torch-npu 2.7.1 are used.
"""

from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.vendors import dense
from tests.support.vendors.dense import Problem, require

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
SPELLINGS = {"pre_tockens": "pre", "pre_tokens": "pre", "next_tockens": "next", "next_tokens": "next"}
SPELLINGS |= {"scale_value": "scale"}
NOT_MODELLED = ("padding_mask", "softmax_in", "prefix", "sink", "dropout_mask", "query_rope", "key_rope")
LARGEST = torch.finfo(torch.float32).max
SCHEMAS = "npu_schemas_2.7.1.txt" if torch.__version__.startswith("2.7.") else "npu_schemas.txt"
# CANN copies an operand that is not contiguous. A test sets this to make such a copy an error.
FORBID_COPIES = False


@cache
def register():
    library = torch.library.Library("npu", "FRAGMENT")
    for schema in Path(__file__).with_name(SCHEMAS).read_text().splitlines():
        name = schema.partition("(")[0]
        if not hasattr(torch.ops.npu, name):
            library.define(schema)
        library.impl(name, _attention_update if name == "npu_attention_update" else partial(_call, name), "CPU")
    return library


def _call(name, *args, **keywords):
    schema = getattr(torch.ops.npu, name).default._schema
    declared = schema.arguments
    given = {a.name: a.default_value for a in declared} | dict(zip((a.name for a in declared), args, strict=False))
    a = SimpleNamespace(**{"pse_type": 1} | {SPELLINGS.get(key, key): v for key, v in (given | keywords).items()})
    dense.CALLS.append((name, a.input_layout, a.sparse_mode))
    assert all(getattr(a, key, None) is None for key in NOT_MODELLED), "the stand-in does not model this argument"
    assert not getattr(a, "softmax_layout", ""), "the stand-in does not model this layout"
    assert a.input_layout in ("BNSD", "BSND", "TND"), "the stand-in does not model this layout"
    operands = [key for key in ("query", "key", "value", "dy", "attention_in") if hasattr(a, key)]
    assert not FORBID_COPIES or all(getattr(a, key).is_contiguous() for key in operands), "CANN would copy an operand"
    if a.input_layout == "BSND":
        vars(a).update({key: getattr(a, key).transpose(1, 2) for key in operands})
    a.backward, a.v2 = "grad" in name, name.endswith("v2")
    _check(a)
    results = _backward(a, unused=len(schema.returns) - 3) if a.backward else _forward(a)
    count = (3 if a.backward else 1) * (a.input_layout == "BSND")
    return *(result.transpose(1, 2).contiguous() for result in results[:count]), *results[count:]


def _attention_update(lse, local_out, update_type):
    require(update_type == 0, "torch-npu 2.7.1 documents only update_type 0")
    require(1 <= len(lse) == len(local_out) <= 16, "it merges 1 to 16 results")
    dense.require_dtype((torch.float32,), *lse, *local_out)
    rows, width = local_out[0].shape
    require({t.shape for t in lse} == {(rows,)} and {t.shape for t in local_out} == {(rows, width)}, "wrong shapes")
    require(rows > 0 and 8 <= width <= 512 and width % 8 == 0, "the head dim must be a multiple of 8, up to 512")
    require(all(t.isfinite().all() for t in lse), "nothing says what it makes of an infinite log-sum-exp")
    return (torch.stack(lse).softmax(0)[..., None] * torch.stack(local_out)).sum(0), torch.empty(0)


def _forward_seed(a):
    """The plain op draws from the device's generator. On Ascend 950 the v2 op uses the seed that it is given."""
    if a.keep_prob == 1:
        return 0
    return a.seed if a.v2 and hasattr(a, "seed") else dense.new_seed()


def _forward(a):
    seed, outs, peaks, totals = _forward_seed(a), [], [], []
    for _, problem in _problems(a, seed):
        empty = ~problem.visible.any(-1, keepdim=True)
        careful = a.inner_precise == 2 or a.sparse_mode != 1
        out, peak, total = (problem if careful else problem._replace(visible=problem.visible | empty)).forward()
        outs.append(out.transpose(0, 1) if a.input_layout == "TND" else out)
        peaks.append(torch.where(total > 0, peak, -LARGEST).flatten())
        totals.append(torch.where(total > 0, total, LARGEST).flatten())
    # In TND this leaves each sequence head-major, under a shape that says otherwise.
    shape, dtype = a.query.shape[:-1], dense.statistics_dtype(a.query)
    peak, total = (torch.cat(parts).to(dtype).view(shape)[..., None].expand(*shape, 8) for parts in (peaks, totals))
    return torch.cat(outs), peak.contiguous(), total.contiguous(), torch.empty(0), seed, seed % 64, _numels(a, seed)


def _backward(a, unused):
    dense.require_dtype(DTYPES, a.query, a.dy, a.attention_in)
    require(a.dy.shape == a.attention_in.shape == (*a.query.shape[:-1], a.value.shape[-1]), "dy has the wrong shape")
    require((a.offset, a.numels) == (a.seed % 64, _numels(a, a.seed)), "offset and numels are not those of forward")
    for statistic in (a.softmax_max, a.softmax_sum):
        require(statistic.shape == (*a.query.shape[:-1], 8) and statistic.is_contiguous(), "a statistic is misshapen")
        require(statistic.dtype == dense.statistics_dtype(a.query), "the statistics must be float32")
        require((statistic == statistic[..., :1]).all(), "a statistic must be repeated 8 times")
    parts = []
    for own, problem in _problems(a, a.seed):
        if own is None:
            parts.append(problem.backward(a.dy, a.attention_in, a.softmax_max[..., 0], a.softmax_sum[..., 0])[:3])
        else:
            statistics = (t[own, :, 0].reshape(a.head_num, -1) for t in (a.softmax_max, a.softmax_sum))
            gradients = problem.backward(a.dy[own].transpose(0, 1), a.attention_in[own].transpose(0, 1), *statistics)
            parts.append([t.transpose(0, 1) for t in gradients[:3]])
    return *(torch.cat(column) for column in zip(*parts, strict=True)), *(torch.empty(0) for _ in range(unused))


def _numels(a, seed):
    return a.query.numel() if seed else 0


def _check(a):
    q, k, v, packed = a.query, a.key, a.value, a.input_layout == "TND"
    dense.require_dtype(DTYPES, q, k, v, a.pse)
    require(q.ndim == k.ndim == v.ndim == len(a.input_layout), "the tensors do not have the layout's dims")
    widest = 512 if a.backward or a.v2 else 768
    require(1 <= v.shape[-1] <= q.shape[-1] == k.shape[-1] <= widest, f"the dims must be Dv <= Dq = Dk <= {widest}")
    require(a.head_num == q.shape[1] <= 256 and q.shape[1] % k.shape[1] == 0, "the heads do not fit")
    require(all(1 <= t.shape[0 if packed else 2] <= 1 << 20 for t in (q, k)), "there must be 1 to 1M tokens")
    require(0 < a.keep_prob <= 1, "keep_prob must be in (0, 1]")
    require((a.actual_seq_qlen is not None) == (a.actual_seq_kvlen is not None) == packed, "lengths go with TND")
    if packed:
        require(len(a.actual_seq_qlen) == len(a.actual_seq_kvlen) <= 1000, "it takes at most 1000 sequences")
        require((a.actual_seq_qlen[-1], a.actual_seq_kvlen[-1]) == (len(q), len(k)), "lengths are cumulative ends")
        require(not a.backward or a.sparse_mode != 4 or a.pre + a.next > 0, "backward needs a band wider than 1")
    if a.pse is not None:
        batch, heads, queries, keys = (*q.shape[:3], k.shape[2])
        shapes = ((batch, heads, queries, keys), (1, heads, queries, keys), (batch, heads, 1, keys))
        require(not packed and a.pse.shape in shapes and a.pse_type in (0, 1), "pse has the wrong shape or type")
    if a.atten_mask is None:
        return
    require(a.atten_mask.dtype in (torch.bool, torch.uint8), "the mask must be bool or uint8")
    if a.sparse_mode in (2, 3, 4):
        require(torch.equal(a.atten_mask.bool(), COMPRESSED), "this mode needs the compressed mask")
    else:
        assert a.sparse_mode == 1, "the stand-in does not model this mode"
        assert not packed, "the stand-in does not model an explicit mask in TND"
        require(a.atten_mask.shape[-2:] == (q.shape[2], k.shape[2]), "the mask must be [..., Sq, Sk]")
        require(a.atten_mask.shape[:-2] in ((), (1, 1), (len(q), 1), q.shape[:2]), "the mask does not broadcast so")


def _problems(a, seed):
    """Each sequence's queries, or None outside TND, and its problem."""
    options = (a.scale, a.pse if a.pse is None or a.pse_type == 0 else a.pse * a.scale, 1 - a.keep_prob)
    if a.input_layout != "TND":
        yield None, Problem(a.query, a.key, a.value, _visible(a, a.query.shape[2], a.key.shape[2]), *options, seed)
        return
    ends = zip(pairwise([0, *a.actual_seq_qlen]), pairwise([0, *a.actual_seq_kvlen]), strict=True)
    for number, ((q0, q1), (k0, k1)) in enumerate(ends):
        assert min(q1 - q0, k1 - k0) > 0, "the stand-in does not model an empty sequence"
        visible = _visible(a, q1 - q0, k1 - k0)
        require(visible.any(-1).all() and (a.sparse_mode != 4 or a.pre >= 0), "in TND every row must see a key")
        tensors = (t.transpose(0, 1) for t in (a.query[q0:q1], a.key[k0:k1], a.value[k0:k1]))
        yield slice(q0, q1), Problem(*tensors, visible, *options, seed + number)


def _visible(a, queries, keys):
    if a.atten_mask is None:
        return torch.ones(queries, keys, dtype=torch.bool)
    if a.sparse_mode == 1:
        return ~a.atten_mask.bool()
    offset = dense.offsets(queries, keys, bottom_right=a.sparse_mode != 2)
    return (offset >= -a.pre) & (offset <= a.next) if a.sparse_mode == 4 else offset <= 0
