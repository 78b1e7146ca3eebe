"""Dense one-process attention, written from the definitions. It imports nothing of seqplan."""

import torch


def dense_mask(rows, length, *, mask="causal", window=None, chunk=None, padding=None, prefix=0):
    """[rows, 1, length, length] for a list of document lengths for each row. A padded query sees nothing."""
    visible = torch.zeros(len(rows), 1, length, length, dtype=torch.bool)
    for row, documents in enumerate(rows):
        start = length - sum(documents) if padding == "left" else 0
        for size in documents:
            q, k = torch.arange(size)[:, None], torch.arange(size)
            seen = torch.ones(size, size, dtype=torch.bool)
            if mask == "causal":
                seen = k <= q
            if mask == "prefix_lm":
                seen = (k <= q) | ((k < prefix) & (q < prefix))
            if isinstance(window, tuple):
                seen = seen & ((q - k <= window[0]) | (window[0] < 0)) & ((k - q <= window[1]) | (window[1] < 0))
            elif window:
                seen = seen & ((q - k).abs() < window)
            if chunk:
                seen = seen & (q // chunk == k // chunk)
            visible[row, 0, start : start + size, start : start + size] = seen
            start += size
    return visible


def dense_attention(q, k, v, visible, *, scale=None, bias=None, sinks=None, softcap=None):
    """[batch, heads, tokens, dim] in and out. A query that sees no key gives 0."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    fully_masked = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return weights[..., : k.shape[2]] @ v
