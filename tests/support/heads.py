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


def transformed(logits, logit_scale=1.0, softcap=None):
    logits = logits * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_log_probs(
    input, weight, bias, ids, *, temperature=1.0, mask=True, skip_ignored=False, **transform
):
    log_p = (transformed(F.linear(input, weight, bias), **transform) / temperature).log_softmax(-1)
    listed = ids if ids.dim() == input.dim() else ids[..., None]
    kept = (listed != -100) & torch.as_tensor(mask, device=ids.device)[..., None]
    return torch.where(kept, log_p.gather(-1, listed.clamp_min(0)), 0).reshape(ids.shape)


def fused_log_probs(input, weight, bias, ids, **keywords):
    return G.linear_log_probs(input, weight, ids, linear_bias=bias, **keywords)


def plain_cross_entropy(
    logits, target, *, softcap=None, logit_scale=1.0, z_loss=0.0, reduction="mean", **rest
):
    """Classes are last."""
    mask, divisor, weight = rest.pop("mask", None), rest.pop("divisor", None), rest.get("weight")
    rest = {"label_smoothing": rest.get("label_smoothing", 0.0)}
    rest["weight"] = None if weight is None else weight.to(logits.dtype)
    logits = transformed(logits, logit_scale, softcap)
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
LOG_PROBS = as_case(fused_log_probs, plain_log_probs)


def profiled(step):
    """The step's events, the GPU's too."""
    with torch.profiler.profile() as profile:
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return profile.events()


def products(step):
    """How many matrix products the step runs, torch's or the library's own."""
    names = ("aten::mm", "aten::addmm")
    return sum(
        "hopper_product" in e.name
        or (e.name in names and getattr(e.cpu_parent, "name", "") not in names)
        for e in profiled(step)
    )


def in_strips(test):
    """For a test of what few logits, taken whole, need not do."""
    return pytest.mark.parametrize("_both_ways", ["in_strips"], indirect=True)(test)
