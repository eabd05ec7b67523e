"""Tensors whose memory does not hold their values: those with the neg bit, and torch's zeros."""

import pytest
import torch
from compare import assert_same_bits, leaves
from heads import CROSS_ENTROPY, both_ways, head, labels
from table import cases

from gpuloss import functional as G


def with_neg_bit(x):
    return torch._neg_view(-x)


def without_storage(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)


lazily = pytest.mark.parametrize("lazy", [with_neg_bit, without_storage])


def assert_reads_the_upstream(function, inputs, lazy):
    results = []
    for spelled_out in (False, True):
        own = leaves(inputs)
        value = function(*own)
        upstream = lazy(torch.full_like(value, 1.75))
        upstream = upstream.clone() if spelled_out else upstream
        results.append(torch.autograd.grad(value, own[0], upstream))
    assert_same_bits(*results)


@lazily
@cases(only="sample")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_upstream(case, reduction, lazy, device):
    guesses = [{}] if case.engine == "strips" else [{}, {"expect_grad": -1.75}]
    for keywords in guesses:
        assert_reads_the_upstream(
            lambda *x, k=keywords: case(*x, reduction=reduction, **k),
            case.inputs(device=device),
            lazy,
        )


@lazily
@both_ways
@pytest.mark.parametrize(
    "function",
    [
        CROSS_ENTROPY,
        lambda *x: CROSS_ENTROPY(*x, reduction="none"),
        lambda x, w, _, target: G.linear_token_stats(x, w, target).entropy,
        lambda x, w, *_: G.linear_distillation_loss(x, w, x.detach() * 2, w.detach()),
    ],
)
def test_upstream_of_a_head(function, lazy, device):
    assert_reads_the_upstream(function, [*head(device=device), labels(device=device)], lazy)


@both_ways
def test_inputs_and_numbers_with_the_neg_bit(device):
    inputs, number = [*head(device=device), labels(device=device)], torch.tensor(3.0, device=device)
    results = []
    for change in (with_neg_bit, torch.clone):
        own = leaves([*map(change, inputs[:3]), inputs[3]])
        value = CROSS_ENTROPY(*own, divisor=change(number), expect_grad=change(number))
        results.append([value, *torch.autograd.grad(value, own[:3], number)])
    torch.testing.assert_close(*results)
