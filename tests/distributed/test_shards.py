"""vocab_group, on several processes, against one process with all the classes."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from compare import FLOOR, REDUCTIONS, error, leaves, upstream_for, value_and_gradients, widened
from heads import CROSS_ENTROPY, LOG_PROBS, head, labels, plain_cross_entropy, products, strips_of
from ranks import spawn, worlds

import gpuloss
from gpuloss import functional as G

CLASSES = 53
EDGES = {1: [0, 53], 2: [0, 17, 53], 3: [0, 30, 31, 53]}
EVERYTHING = {"label_smoothing": 0.1, "softcap": 4.0, "logit_scale": 0.5, "z_loss": 0.01}


class Shard:
    """The last rank has the first classes, so vocab_start matters."""

    def __init__(self, device):
        size = dist.get_world_size()
        place = size - 1 - dist.get_rank()
        self.own, self.device = slice(*EDGES[size][place : place + 2]), device
        self.keywords = {"vocab_group": dist.group.WORLD, "vocab_start": self.own.start}

    def of(self, target):
        return target[..., self.own] if target.is_floating_point() else target

    def fitted(self, keywords):
        weight = keywords.get("weight")
        return keywords | self.keywords | ({} if weight is None else {"weight": weight[self.own]})

    def cross_entropy(self, logits, target, **keywords):
        target = self.of(target).movedim(-1, 1) if target.is_floating_point() else target
        return G.cross_entropy(
            logits[..., self.own].movedim(-1, 1), target, **self.fitted(keywords)
        )

    def linear(self, input, weight, bias, target, /, **keywords):
        return CROSS_ENTROPY(
            input, weight[self.own], bias[self.own], self.of(target), **self.fitted(keywords)
        )


def assert_equal_to_one_process(sharded, plain, inputs, shared, **keywords):
    """The first `shared` inputs are whole on every rank. The others' gradients add up."""
    want = value_and_gradients(plain, [widened(x) for x in inputs], **keywords)
    eager = value_and_gradients(plain, inputs, **keywords)
    got = value_and_gradients(sharded, inputs, **keywords)
    first_ranks = got[0].clone()
    dist.broadcast(first_ranks, 0)
    assert torch.equal(got[0], first_ranks)
    for part in got[1 + shared :]:
        dist.all_reduce(part)
    with torch.no_grad():
        bare = sharded(*inputs, **keywords)
    for ours, theirs, exact in zip([bare, *got], [eager[0], *eager], [want[0], *want], strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, exact) <= max(FLOOR[ours.dtype], 2 * error(theirs, exact)), keywords


def check_values_and_gradients(shard):
    device, tokens = shard.device, (3, 12)
    weighted = {"weight": torch.randint(1, 9, (CLASSES,), device=device) / 4}
    masked = {"mask": torch.rand(12, device=device) < 0.7}
    options = [{}, {"label_smoothing": 0.2}, weighted | masked, EVERYTHING | weighted]
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    for dtype, soft, reduction, keywords in itertools.product(
        dtypes, (False, True), REDUCTIONS, options
    ):
        input, weight, bias = head(tokens, dtype=dtype, device=device)
        target = labels(tokens, device=device)
        if soft:
            target = torch.randn(*tokens, CLASSES, device=device).softmax(-1).to(dtype)
        keywords = keywords | {"reduction": reduction}
        if "weight" in keywords:
            keywords["weight"] = keywords["weight"].to(dtype)
        if reduction == "mean" and "softcap" in keywords:
            keywords["divisor"] = 11
        logits = F.linear(input, weight, bias)
        assert_equal_to_one_process(
            shard.cross_entropy, plain_cross_entropy, [logits, target], 0, **keywords
        )
        keywords |= {"options": strips_of(10), "skip_ignored": "mask" in keywords}
        inputs = [input, weight, bias, target]
        assert_equal_to_one_process(shard.linear, CROSS_ENTROPY.expected, inputs, 1, **keywords)


def check_token_statistics(shard):
    device, tokens = shard.device, (3, 12)
    target, ids = labels(tokens, device=device), labels((*tokens, 5), device=device)
    options = {"temperature": 0.7, "mask": torch.rand(12, device=device) < 0.7}

    def of_logits(logits, target, own=slice(None), **keywords):
        return torch.stack(G.token_stats(logits[..., own], target, **keywords)[:3])

    def of_head(input, weight, bias, target, own=slice(None), **keywords):
        stats = G.linear_token_stats(input, weight[own], target, linear_bias=bias[own], **keywords)
        return torch.stack([*stats[:3], stats.argmax.to(stats.entropy.dtype)])

    def of_ids(input, weight, bias, ids, own=slice(None), **keywords):
        return LOG_PROBS(input, weight[own], bias[own], ids, **keywords)

    for dtype, more in itertools.product(
        (torch.float64, torch.float32, torch.bfloat16), ({}, {"softcap": 4.0, "logit_scale": 0.5})
    ):
        parts = head(tokens, dtype=dtype, device=device)
        for function, inputs, shared in [
            (of_logits, [F.linear(*parts), target], 0),
            (of_head, [*parts, target], 1),
            (of_ids, [*parts, target], 1),
            (of_ids, [*parts, ids], 1),
        ]:
            sharded = partial(function, own=shard.own, **shard.keywords)
            assert_equal_to_one_process(sharded, function, inputs, shared, **options, **more)
    inputs = [*head(tokens, device=device), target]
    got, want = (f(*inputs, return_stats=True) for f in (shard.linear, CROSS_ENTROPY))
    torch.testing.assert_close(got, want)
    tied = torch.zeros(4, CLASSES, device=device)
    tied[1, 20:], tied[2, 52], tied[3, 5] = 1, 1, 40
    stats = G.token_stats(tied[:, shard.own], target[0, :4] * 0 + 5, **shard.keywords)
    assert stats.argmax.tolist() == [0, 20, 52, 5]
    assert stats.log_prob[3].item() == pytest.approx(-52 * math.exp(-40), rel=1e-4, abs=0)


def check_a_shard_that_is_ruled_out(shard):
    """From class 17 on, which is a whole shard of two or three."""
    input, weight, bias = head((6,), device=shard.device)
    bias[17:] = -math.inf
    logits, target = F.linear(input, weight, bias), torch.arange(6, device=shard.device)
    logits[0] = torch.randn(CLASSES)

    def of_logits(logits, own=slice(None), **keywords):
        return torch.stack(G.token_stats(logits[:, own], target, **keywords)[:3])

    def of_head(input, weight, bias, own=slice(None), **keywords):
        stats = G.linear_token_stats(input, weight[own], target, linear_bias=bias[own], **keywords)
        return torch.stack([*stats[:3], stats.argmax.to(stats.entropy.dtype)])

    for function, inputs, shared in [(of_logits, [logits], 0), (of_head, [input, weight, bias], 1)]:
        sharded = partial(function, own=shard.own, **shard.keywords)
        assert_equal_to_one_process(sharded, function, inputs, shared)
    nothing = torch.full_like(logits, -math.inf)
    assert of_logits(nothing, shard.own, **shard.keywords)[:2].isnan().all()


def check_special_values(shard):
    logits, target = (
        torch.randn(6, CLASSES, device=shard.device),
        torch.arange(6, device=shard.device),
    )
    logits[0, 17:] = -math.inf  # as a padded vocabulary is masked
    logits[1] = 3e9
    logits[2], target[2] = math.nan, -100
    got = value_and_gradients(shard.cross_entropy, [logits, target], reduction="none")
    dist.all_reduce(got[1])
    with gpuloss.backend("native"):  # torch's own op lets the NaN through
        want = value_and_gradients(G.cross_entropy, [logits, target], reduction="none")
    torch.testing.assert_close(got, want)
    weightless = torch.zeros(CLASSES, device=shard.device)
    assert shard.cross_entropy(logits, target.clamp_min(0), weight=weightless, reduction="none")[
        2
    ].isnan()
    inputs = [*head((6,), device=shard.device), torch.full_like(target, -100)]
    value, *gradients = value_and_gradients(shard.linear, inputs)
    assert value.isnan()
    assert all((gradient == 0).all() for gradient in gradients)


def check_modules_in_rank_order(shard):
    own = slice(*EDGES[dist.get_world_size()][dist.get_rank() :][:2])
    (input, weight, _), target = head(device=shard.device), labels(device=shard.device)
    want = F.cross_entropy(input @ weight.T, target)
    fused = gpuloss.LinearCrossEntropyLoss(
        24, own.stop - own.start, vocab_group=dist.group.WORLD, device=shard.device
    )
    fused.load_state_dict({"linear.weight": weight[own]})
    torch.testing.assert_close(fused(input, target), want)
    torch.testing.assert_close(torch.compile(fused, backend="eager")(input, target), want)
    criterion = gpuloss.CrossEntropyLoss(vocab_group=dist.group.WORLD, inplace=True)
    torch.testing.assert_close(criterion(fused.linear(input), target), want)
    fused_twin, criterion_twin = copy.deepcopy([fused, criterion])
    assert fused_twin.linear.weight.data_ptr() != fused.linear.weight.data_ptr()
    torch.testing.assert_close(fused_twin(input, target), want)
    torch.testing.assert_close(criterion_twin(fused.linear(input), target), want)


def check_costs_and_repeats(shard):
    input, weight, _ = leaves(head(device=shard.device))
    target = labels(device=shard.device)

    def loss():
        return G.linear_cross_entropy(input, weight[shard.own], target, **shard.keywords)

    assert products(lambda: loss().backward()) == 3
    value = loss()
    first = torch.autograd.grad(value, input, upstream_for(value), retain_graph=True)
    assert torch.equal(first[0], torch.autograd.grad(value, input, upstream_for(value))[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(), input, create_graph=True)


def check_inputs_that_change_before_backward(shard):
    logits = torch.randn(6, CLASSES, device=shard.device, requires_grad=True)
    for reduction in ("mean", "none"):
        own, target = logits * 1, torch.arange(6, device=shard.device) * 9
        (want,) = torch.autograd.grad(F.cross_entropy(own, target, reduction=reduction).sum(), own)
        loss = shard.cross_entropy(own, target, reduction=reduction)
        own /= 3
        target.zero_()
        (got,) = torch.autograd.grad(loss.sum(), logits)
        torch.testing.assert_close(got[:, shard.own], want[:, shard.own])


def check_that_all_ranks_refuse(shard):
    logits, target = torch.randn(4, CLASSES), torch.tensor([0, 1, 2, CLASSES])
    with pytest.raises(IndexError, match="out of bounds"):
        shard.cross_entropy(logits, target)
    with pytest.raises(ValueError, match="the same targets"):
        shard.cross_entropy(logits, torch.tensor([0, 1, 2, 3]).roll(dist.get_rank()))
    input, weight, bias = head()
    with pytest.raises(ValueError, match="requires_grad"):
        shard.linear(input.requires_grad_(dist.get_rank() == 1), weight, bias, labels())
    with pytest.raises(ValueError, match="vocab_start must place the shards"):
        G.cross_entropy(
            logits[:, shard.own], target * 0, vocab_group=dist.group.WORLD, vocab_start=0
        )


def work(device):
    shard = Shard(device)
    checks = [
        check_values_and_gradients,
        check_token_statistics,
        check_a_shard_that_is_ruled_out,
        check_special_values,
        check_modules_in_rank_order,
        check_costs_and_repeats,
        check_inputs_that_change_before_backward,
    ]
    checks += [check_that_all_ranks_refuse] if device == "cpu" else []
    for mode, check in itertools.product(("native", "torch"), checks):
        torch.manual_seed(0)
        with gpuloss.backend(mode):
            check(shard)


@worlds
def test_shards(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)
