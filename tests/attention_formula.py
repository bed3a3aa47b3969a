"""Attention written out plainly, for the tests of Ascend's attention ops."""

import torch


def scores_of(q, k, scale):
    return q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT * scale


def attention(q, k, v, scale, hidden=None, bias=0, kept=1):
    """For [..., head, token, feature]."""
    scores = scores_of(q, k, scale) + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return weights * kept @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)


def causal(queries, keys):
    """True where a key is hidden, when the two sequences end together."""
    return torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def by_sequence(qs, ks, vs, scale, hidden=causal):
    """For lists of [token, head, feature]. The results are packed."""
    parts = [
        attention(*(x.transpose(0, 1) for x in (q, k, v)), scale, hidden and hidden(len(q), len(k)))
        for q, k, v in zip(qs, ks, vs)
    ]
    return torch.cat(parts, 1).transpose(0, 1)


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
