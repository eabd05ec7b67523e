"""linear_log_probs, and what it shares with the other unreduced heads: fewer products."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, assert_same_bits, floats, leaves, modes, value_and_gradients
from heads import (
    CROSS_ENTROPY,
    LOG_PROBS,
    both_ways,
    head,
    in_strips,
    labels,
    products,
    strips_of,
)
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G
from gpuloss._runtime import hooks

pytestmark = both_ways
TRANSFORMS = {"temperature": 0.7, "logit_scale": 1.5, "softcap": 4.0}


@floats
@modes
@pytest.mark.parametrize("listed", [(), (1,), (3,), (70,)], ids=str)
@pytest.mark.parametrize("keywords", [{}, TRANSFORMS], ids=["plain", "capped"])
def test_accuracy(dtype, mode, listed, keywords, device):
    """Of 70 ids, some must name the same class."""
    inputs = [*head((5, 9), dtype=dtype, device=device), labels((5, 9, *listed), device=device)]
    with gpuloss.backend(mode):
        value, *_ = assert_accurate(LOG_PROBS, inputs, **keywords)
    assert value.dtype == torch.promote_types(dtype, torch.float32)


@modes
@pytest.mark.parametrize("listed", [(), (0,), (4,)], ids=str)
@pytest.mark.parametrize("tokens", [(), (0,), (600,)], ids=str)
@pytest.mark.parametrize("skip", [False, True])
def test_dropped_tokens_may_hold_anything(mode, listed, tokens, skip, device):
    ids = torch.randint(53, (*tokens, *listed), device=device)
    ids[torch.rand(ids.shape, device=device) < 0.6] = -100
    inputs, mask = [*head(tokens, device=device), ids], torch.rand(tokens, device=device) < 0.7
    with gpuloss.backend(mode):
        want = assert_accurate(LOG_PROBS, inputs, mask=mask, skip_ignored=skip)
        inputs[0][~mask], ids[~mask] = math.nan, 1000
        got = value_and_gradients(LOG_PROBS, inputs, mask=mask, skip_ignored=skip)
    assert_same_bits(got, want)


@modes
def test_ids_of_large_logits_and_after_a_hopeless_one(mode, device):
    weight = torch.tensor([[1.0], [0], [-1], [-1e30]], device=device)
    input = torch.tensor([[1.0, 1e5], [1, 0]], device=device)
    inputs = [input, F.pad(weight, (0, 1), value=1), weight.new_zeros(4)]
    ids = torch.tensor([[0, 1, 2], [3, 2, 1]], device=device)
    with gpuloss.backend(mode):
        got = LOG_PROBS(*inputs, ids)
    torch.testing.assert_close(got, LOG_PROBS.expected(*(x.double() for x in inputs), ids).float())


@modes
def test_an_ignore_index_does_not_wrap_to_a_byte(mode, device):
    input, weight, _ = head((2,), device=device)
    ids = torch.tensor([0, 1], dtype=torch.uint8, device=device)
    with gpuloss.backend(mode):
        assert G.linear_log_probs(input, weight, ids, ignore_index=-(2**63)).lt(0).all()
        assert G.cross_entropy(input, ids, ignore_index=-(2**63), reduction="none").gt(0).all()


def test_skipping_under_autocast_to_the_other_half(device):
    inputs = [*head(device=device), labels(device=device)]
    keywords = {"reduction": "none", "out_dtype": torch.bfloat16}
    with torch.autocast(device.type, torch.float16):
        got, want = (CROSS_ENTROPY(*inputs, skip_ignored=x, **keywords) for x in (True, False))
    torch.testing.assert_close(got, want)


def of_stats(input, weight, target):
    return G.linear_token_stats(input, weight, target).log_prob


def of_cross_entropy(input, weight, target):
    return G.linear_cross_entropy(input, weight, target, reduction="none")


unreduced = pytest.mark.parametrize("function", [G.linear_log_probs, of_stats, of_cross_entropy])


@in_strips
@unreduced
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("trained", "count"), [("xw", 3), ("x", 2), ("w", 2)])
def test_number_of_products(function, dtype, trained, count, device):
    input, weight, _ = head(dtype=dtype, device=device)
    input.requires_grad_("x" in trained), weight.requires_grad_("w" in trained)
    target, weights = labels(device=device), torch.randn(37, device=device)
    assert products(lambda: (function(input, weight, target) * weights).sum().backward()) == count


@in_strips
@pytest.mark.parametrize(
    ("frozen", "expected", "count"),
    [(False, False, 4), (False, True, 4), (True, False, 4), (True, True, 3)],
)
def test_another_statistics_gradient_costs_the_logits_again(frozen, expected, count, device):
    input, weight, _ = head(device=device)
    inputs = [input.requires_grad_(), weight.requires_grad_(not frozen), labels(device=device)]

    def gradient(**hint):
        stats = G.linear_token_stats(*inputs, **hint)
        return [
            torch.autograd.grad((stats.log_prob + stats.entropy).sum(), inputs[: 2 - frozen])[0]
        ]

    assert products(lambda: gradient(expect_entropy_grad=expected)) == count
    assert_same_bits(gradient(expect_entropy_grad=expected), gradient())


@floats
@modes
@pytest.mark.parametrize("frozen", ["", "input", "weight"])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 2)], ids=str)
def test_any_statistics_of_any_frozen_head(dtype, mode, frozen, used, device):
    input, weight, bias = head((300,), dtype=dtype, device=device)
    target = labels((300,), device=device)

    def fused(input, weight):
        stats = G.linear_token_stats(input, weight, target, linear_bias=bias.to(input.dtype))
        return sum(stats[index] for index in used)

    def plain(input, weight):
        logits = input @ weight.T + bias.to(input.dtype)
        log_p = logits.log_softmax(-1)
        picked = log_p.gather(1, target.clamp_min(0)[:, None])[:, 0]
        stats = (picked, -(log_p.exp() * log_p).sum(1), logits.logsumexp(1))
        return sum(stats[index] for index in used) * (target >= 0)

    def holding(function):
        if frozen == "input":
            return lambda w: function(input.to(w.dtype), w)
        return (lambda x: function(x, weight.to(x.dtype))) if frozen else function

    case = holding(fused)
    case.expected, case.name, case.engine = holding(plain), "statistics", "heads"
    with gpuloss.backend(mode):
        assert_accurate(case, {"": [input, weight], "input": [weight], "weight": [input]}[frozen])


@in_strips
@floats
@pytest.mark.parametrize("fitting", [0, 255, 256, 600, 900])
@pytest.mark.parametrize("rows", [None, 100])
def test_tokens_past_the_budget_are_computed_again(dtype, fitting, rows, device, monkeypatch):
    monkeypatch.setattr(hooks, "_memory_of", lambda _: 32 * fitting * (64 * dtype.itemsize + 8))
    inputs = [*head((900,), dtype=dtype, device=device), labels((900,), device=device)]
    assert_accurate(CROSS_ENTROPY, inputs, reduction="none", options=strips_of(rows))
    assert_accurate(LOG_PROBS, inputs)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        LOG_PROBS(*leaves(inputs))
    budget = hooks._memory_of(device) // 32
    assert [x.nbytes for x in saved if x.dtype == torch.uint8] == [budget]


@unreduced
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_second_backward_and_a_checkpoint(function, dtype, frozen, device):
    input, weight, _ = head((300,), dtype=dtype, device=device)
    inputs = [input.requires_grad_(), weight.requires_grad_(not frozen), labels((300,), 53, device)]
    trained, value = inputs[: 2 - frozen], function(*inputs)
    upstream = torch.randn_like(value)
    want = torch.autograd.grad(function(*inputs), trained, upstream)
    torch.autograd.grad(value, trained, upstream * 3, retain_graph=True)
    assert_same_bits(torch.autograd.grad(value, trained, upstream), want)
    again = checkpoint(function, *inputs, use_reentrant=False)
    for got, expected in zip(torch.autograd.grad(again, trained, upstream), want, strict=True):
        torch.testing.assert_close(got, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("listed", [(), (3,)], ids=str)
def test_second_derivatives(listed, device):
    parts, ids = leaves(head((5,), 4, 6, torch.float64, device)), labels((5, *listed), 6, device)
    assert torch.autograd.gradgradcheck(lambda *x: LOG_PROBS(*x, ids, **TRANSFORMS), parts)


@pytest.mark.parametrize("listed", [(), (3,)], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_compiled(listed, frozen, device):
    torch.compiler.reset()
    weight, bias = head(device=device)[1:]

    def function(input, ids, *trained):
        return LOG_PROBS(input, *(trained or (weight, bias)), ids)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (37, 300):
        inputs = [head((tokens,), device=device)[0], labels((tokens, *listed), device=device)]
        inputs += [] if frozen else [weight, bias]
        torch.testing.assert_close(*(value_and_gradients(f, inputs) for f in (compiled, function)))


@modes
@pytest.mark.parametrize(
    ("ids", "exception", "message"),
    [
        (torch.zeros(5, dtype=torch.int64), ValueError, r"ids must have shape \[4\]"),
        (torch.zeros(4, 2, 2, dtype=torch.int64), ValueError, "one more axis at most"),
        (torch.zeros(4, 2), TypeError, "ids must be int64 or uint8"),
        (torch.tensor([[0, 5]] * 4), IndexError, "in ids is out of bounds"),
        (torch.tensor([[0, -1]] * 4), IndexError, "in ids is out of bounds"),
        ([0, 1, 2, 3], TypeError, "ids must be a Tensor"),
    ],
)
def test_bad_ids(mode, ids, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        G.linear_log_probs(torch.ones(4, 3), torch.ones(5, 3), ids)
