"""Inputs and oracles for the losses with a linear layer. The oracles use torch alone."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from gpuloss import functional as G

both_ways = pytest.mark.usefixtures("_both_ways")


def strips_of(rows):
    """Stands for torch's LinearCrossEntropyOptions, which torch 2.11 lacks."""
    return SimpleNamespace(batch_chunk_size=rows)


def head(tokens=(37,), features=24, classes=53, dtype=torch.float32, device="cpu"):
    """An input, a weight and a bias."""
    input = torch.randn(*tokens, features, device=device)
    weight = torch.randn(classes, features, device=device) * 1.5 / max(features, 1) ** 0.5
    return [x.to(dtype) for x in (input, weight, torch.randn(classes, device=device))]


def labels(tokens=(37,), classes=53, device="cpu"):
    """A quarter are ignored, but never the first."""
    target = torch.randint(classes, tokens, device=device)
    target.view(-1)[1::4] = -100
    return target


def plain_cross_entropy(
    logits, target, *, softcap=None, logit_scale=1.0, z_loss=0.0, reduction="mean", **rest
):
    """Classes are last."""
    mask, divisor, weight = rest.pop("mask", None), rest.pop("divisor", None), rest.get("weight")
    rest = {"label_smoothing": rest.get("label_smoothing", 0.0)}
    rest["weight"] = None if weight is None else weight.to(logits.dtype)
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    soft, tokens = target.is_floating_point(), logits.shape[:-1]
    flat = target.reshape(-1, logits.shape[-1]).to(logits.dtype) if soft else target.reshape(-1)
    terms = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), flat, reduction="none", **rest)
    kept = torch.ones(tokens, dtype=torch.bool, device=logits.device) if soft else target != -100
    kept = kept if mask is None else kept & mask
    terms = (terms.reshape(tokens) + z_loss * logits.logsumexp(-1).square()) * kept
    if reduction != "mean":
        return terms if reduction == "none" else terms.sum()
    if divisor is None:
        counts = kept if soft or weight is None else rest["weight"][target.clamp_min(0)] * kept
        divisor = counts.sum()
    return terms.sum() / divisor


def fused_cross_entropy(input, weight, bias, target, /, **keywords):
    return G.linear_cross_entropy(input, weight, target, linear_bias=bias, **keywords)


def as_case(fused, plain):
    """What compare.assert_accurate takes."""
    case = partial(fused)
    case.expected, case.name, case.engine = plain, fused.__name__, "heads"
    return case


CROSS_ENTROPY = as_case(
    fused_cross_entropy, lambda x, w, b, t, /, **k: plain_cross_entropy(F.linear(x, w, b), t, **k)
)


def products(step):
    """How many matrix products the step runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = ("aten::mm", "aten::addmm")
    return sum(
        e.name in names and getattr(e.cpu_parent, "name", "") not in names for e in profile.events()
    )


def in_strips(test):
    """For a test of what few logits, taken whole, need not do."""
    return pytest.mark.parametrize("_both_ways", ["in_strips"], indirect=True)(test)
