"""linear_token_stats and linear_distillation_loss."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    floats,
    leaves,
    modes,
    reductions,
    value_and_gradients,
)
from heads import as_case, both_ways, head, in_strips, labels, products, transformed

import gpuloss
from gpuloss import functional as G

pytestmark = both_ways


def fused_stats(input, weight, bias, target, **keywords):
    return torch.stack(
        G.linear_token_stats(input, weight, target, linear_bias=bias, **keywords)[:3]
    )


def plain_stats(
    input, weight, bias, target, temperature=1.0, mask=True, skip_ignored=False, **transform
):
    logits = transformed(F.linear(input, weight, bias), **transform) / temperature
    log_p = logits.log_softmax(-1)
    picked = log_p.gather(-1, target.clamp_min(0)[..., None])[..., 0]
    stats = torch.stack([picked, -(log_p.exp() * log_p).sum(-1), logits.logsumexp(-1)])
    return stats * ((target != -100) & mask)


STATS = as_case(fused_stats, plain_stats)


@floats
@modes
@pytest.mark.parametrize("tokens", [(), (5, 9), (1100,)], ids=str)
@pytest.mark.parametrize("skip", [False, True])
def test_token_stats(dtype, mode, tokens, skip, device):
    inputs = [*head(tokens, dtype=dtype, device=device), labels(tokens, device=device)]
    mask = (torch.arange(math.prod(tokens), device=device) % 3 != 2).reshape(tokens)
    with gpuloss.backend(mode):
        assert_accurate(STATS, inputs, temperature=0.7, mask=mask, skip_ignored=skip)


@floats
@modes
@pytest.mark.parametrize("softcap", [None, 2.5])
def test_scale_then_cap_then_temperature(dtype, mode, softcap, device):
    inputs = [*head(dtype=dtype, device=device), labels(device=device)]
    with gpuloss.backend(mode):
        assert_accurate(STATS, inputs, temperature=0.7, logit_scale=1.5, softcap=softcap)


@pytest.mark.parametrize("skip", [False, True])
def test_argmax(skip, device):
    input, weight, _ = head((3, 200), dtype=torch.float64, device=device)
    target = labels((3, 200), device=device)
    stats = G.linear_token_stats(input, weight, target, skip_ignored=skip)
    assert torch.equal(stats.argmax, F.linear(input, weight).argmax(-1) * (target >= 0))


def divergence(p, q, kind, beta=0.5):
    if kind == "js":
        m = beta * p + (1 - beta) * q
        return beta * divergence(p, m, "kl") + (1 - beta) * divergence(q, m, "kl")
    shares = {
        "kl": lambda: p * (p / q).log(),
        "reverse_kl": lambda: q * (q / p).log(),
        "total_variation": lambda: (p - q).abs() / 2,
        "hellinger": lambda: (p.sqrt() - q.sqrt()).square() / 2,
        "chi_square": lambda: (p - q).square() / (q + 1e-8),
    }
    return shares[kind]().sum(-1)


def fused_distillation(x, w, b, teacher_x, teacher_w, teacher_b, **keywords):
    return G.linear_distillation_loss(
        x, w, teacher_x, teacher_w, student_bias=b, teacher_bias=teacher_b, **keywords
    )


def plain_distillation(*tensors, kind="kl", temperature=1.0, beta=0.5, reduction="mean", **rest):
    wide = torch.promote_types(tensors[0].dtype, torch.float32)

    def probabilities(side, parts):
        scale, softcap = rest.get(f"{side}_logit_scale", 1.0), rest.get(f"{side}_softcap")
        return (transformed(F.linear(*parts).to(wide), scale, softcap) / temperature).softmax(-1)

    q, p = probabilities("student", tensors[:3]), probabilities("teacher", tensors[3:])
    terms = divergence(p, q, kind, beta)
    mask = rest.get("mask", torch.ones_like(terms))
    terms = terms * mask
    return (
        terms if reduction == "none" else terms.sum() / (mask.sum() if reduction == "mean" else 1)
    )


DISTILLATION = as_case(fused_distillation, plain_distillation)
KINDS = ["kl", "reverse_kl", "js", "total_variation", "hellinger", "chi_square"]


def pair(tokens, dtype, device):
    return [*head(tokens, 24, 53, dtype, device), *head(tokens, 40, 53, dtype, device)]


@floats
@reductions
@pytest.mark.parametrize("kind", KINDS)
def test_distillation(dtype, reduction, kind, device):
    keywords = {
        "kind": kind,
        "reduction": reduction,
        "temperature": 3.0,
        "beta": 0.8 if kind == "js" else 0.5,
    }
    assert_accurate(DISTILLATION, pair((3, 200), dtype, device), **keywords)


@floats
@reductions
@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "js"])
@pytest.mark.parametrize(
    "transforms",
    [
        {"student_softcap": 2.0, "teacher_logit_scale": 0.5},
        {"student_logit_scale": 1.5, "teacher_softcap": 3.0, "teacher_logit_scale": 2.0},
    ],
    ids=["student", "teacher"],
)
def test_each_sides_scale_and_cap(dtype, reduction, kind, transforms, device):
    inputs, mask = pair((300,), dtype, device), torch.arange(300, device=device) % 5 != 0
    keywords = {"kind": kind, "reduction": reduction, "temperature": 2.0, "mask": mask} | transforms
    want = assert_accurate(DISTILLATION, inputs, **keywords)
    inputs[0][~mask] = inputs[3][~mask] = math.nan
    assert_same_bits(value_and_gradients(DISTILLATION, inputs, **keywords), want)


@modes
@reductions
@pytest.mark.parametrize("skip", [False, True])
def test_masked_tokens_may_hold_nan(mode, reduction, skip, device):
    inputs, mask = pair((600,), torch.float32, device), torch.rand(600, device=device) < 0.6
    keywords = {"mask": mask, "reduction": reduction, "skip_ignored": skip}
    with gpuloss.backend(mode):
        want = assert_accurate(DISTILLATION, inputs, **keywords)
        inputs[0][~mask] = inputs[3][~mask] = math.nan
        assert_same_bits(value_and_gradients(DISTILLATION, inputs, **keywords), want)


@in_strips
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_frozen_teacher_costs_one_product(dtype, device):
    x, w, _ = leaves(head(dtype=dtype, device=device))
    with torch.inference_mode():
        teacher = head(features=40, dtype=torch.bfloat16, device=device)[:2]
    assert products(lambda: G.linear_distillation_loss(x, w, *teacher).backward()) == 4
    exact = leaves([x.double(), w.double()])
    logits = F.linear(*(x.double() for x in teacher))
    divergence(logits.softmax(-1), F.linear(*exact).softmax(-1), "kl").mean().backward()
    assert error(w.grad, exact[1].grad) < (2e-3 if dtype == torch.float16 else 1e-4)


def test_steep_float16_gradients_do_not_overflow(device):
    x, w, _, teacher_x, teacher_w, _ = pair((64,), torch.float16, device)
    inputs = leaves([x * 3, w, x.double() * 3, w.double()])
    teacher = (teacher_x * 200, teacher_w)
    G.linear_distillation_loss(*inputs[:2], *teacher, "reverse_kl").backward()
    log_p, log_q = (
        F.linear(*(x.double() for x in teacher)).log_softmax(-1),
        F.linear(*inputs[2:]).log_softmax(-1),
    )
    (log_q.exp() * (log_q - log_p)).sum(-1).mean().backward()
    assert error(inputs[0].grad, inputs[2].grad) < 1e-2


X, W = torch.ones(4, 3), torch.ones(5, 3)


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (
            lambda: G.linear_distillation_loss(X, W, X, W[:4]),
            RuntimeError,
            r"\[4, 5\] and \[4, 4\]",
        ),
        (
            lambda: G.linear_distillation_loss(X, W, X[:1], W),
            RuntimeError,
            r"\[4, 5\] and \[1, 5\]",
        ),
        (
            lambda: G.linear_distillation_loss(X, W, X, W.T),
            RuntimeError,
            "teacher_input and teacher_weight",
        ),
        (lambda: G.linear_distillation_loss(X, W, X, W, "l2"), ValueError, "kind must be one of"),
        (
            lambda: G.linear_distillation_loss(X, W, X, W, teacher_softcap=0),
            ValueError,
            "teacher_softcap must be positive",
        ),
        (
            lambda: G.linear_token_stats(X, W[:, None], X[:, 0].long()),
            ValueError,
            r"\[classes, features\]",
        ),
        (lambda: G.linear_token_stats(X, W, X.long()), ValueError, r"target must have shape \[4\]"),
        (lambda: G.linear_token_stats(X, W, X[:, 0].long() * 5), IndexError, "out of bounds"),
    ],
)
def test_bad_arguments(call, exception, message):
    with pytest.raises(exception, match=message):
        call()
