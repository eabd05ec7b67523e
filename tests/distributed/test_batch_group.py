"""batch_group, on several processes, against one process with the whole batch."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from compare import error
from pairs import (
    batch_hard,
    fast_ap,
    has_both,
    has_positive,
    info_nce,
    multi_similarity,
    nt_xent,
    positive_pairs,
    siglip,
    supcon,
)
from ranks import spawn, worlds
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpuloss
from gpuloss import functional as G

ROWS = 14
SPLITS = {1: [[0, 14]], 2: [[0, 7, 14], [0, 11, 14]], 3: [[0, 1, 9, 14], [0, 5, 5, 14]]}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 5), nn.Linear(6, 5)
        self.numbers = nn.Parameter(torch.tensor([1.5, -0.5]))

    def forward(self, x, y):
        return self.first(x), self.second(y), *self.numbers.unbind()


def two_negatives(keys):
    return torch.cat([keys, keys.cos()])


# Each takes the library, both towers' rows, a scale, a bias, two sets of labels and the keywords.
CALLS = {
    "fast_ap": lambda F, x, y, s, b, i, j, **k: F.fast_ap_loss(x, i, **k),
    "centers": lambda F, x, y, s, b, i, j, **k: F.fast_ap_loss(x, i, binning="centers", **k),
    "gallery": lambda F, x, y, s, b, i, j, **k: F.fast_ap_loss(x, i, ref_emb=y, ref_labels=j, **k),
    "supcon": lambda F, x, y, s, b, i, j, **k: F.supcon_loss(x, i.double(), s / 5, **k),
    "nt_xent": lambda F, x, y, s, b, i, j, **k: F.nt_xent_loss(x, i, s / 5, **k),
    "mined": lambda F, x, y, s, b, i, j, **k: F.multi_similarity_loss(x, i, epsilon=0.1, **k),
    "hardest": lambda F, x, y, s, b, i, j, **k: F.batch_hard_triplet_loss(x, i, **k),
    "info_nce": lambda F, x, y, s, b, i, j, **k: F.info_nce_loss(x, two_negatives(y), scale=s, **k),
    "clip": lambda F, x, y, s, b, i, j, **k: F.info_nce_loss(x, y, scale=s, symmetric=True, **k),
    "siglip": lambda F, x, y, s, b, i, j, **k: F.siglip_loss(x, y, s, b, **k),
}


def reduced(oracle, count=None):
    def loss(x, y, *rest, reduction="mean", mask=None, divisor=None, **keywords):
        terms = oracle(x, y, *rest, **keywords)
        gallery = [keywords[name] for name in ("ref_emb", "ref_labels") if name in keywords]
        counts_all = count is None or keywords.get("binning") == "centers"
        counts = torch.ones_like(terms) if counts_all else count(x, y, *gallery)
        if mask is not None:
            terms, counts = terms * mask, counts * mask
        if reduction != "mean":
            return terms if reduction == "none" else terms.sum()
        return terms.sum() / (divisor or counts.sum())

    return staticmethod(loss)


class Plain:
    fast_ap_loss, supcon_loss = reduced(fast_ap, has_positive), reduced(supcon, has_both)
    nt_xent_loss = reduced(nt_xent, positive_pairs)
    multi_similarity_loss = reduced(multi_similarity)
    batch_hard_triplet_loss = reduced(batch_hard, has_both)
    info_nce_loss, siglip_loss = reduced(info_nce), reduced(siglip)


def touching(outputs, loss):
    """DDP waits for a gradient of every parameter."""
    return loss + 0 * sum(output.sum() for output in outputs)


def check_parameter_gradients_under_ddp(device):
    size, rank = dist.get_world_size(), dist.get_rank()
    x, y = torch.randn(2, ROWS, 6, dtype=torch.float64).to(device)
    labels, mask = torch.randint(5, (2, ROWS)).to(device), (torch.rand(ROWS) < 0.7).to(device)
    weights = torch.rand(ROWS, dtype=torch.float64).to(device)
    alone = Towers().to(device, torch.float64)
    shared = DistributedDataParallel(copy.deepcopy(alone))
    options = [{}, {"mask": mask}, {"divisor": 3}, {"reduction": "sum"}, {"reduction": "none"}]
    for edges, (name, call), keywords in itertools.product(SPLITS[size], CALLS.items(), options):
        own, unreduced = slice(*edges[rank : rank + 2]), keywords.get("reduction") == "none"
        outputs = alone(x, y)
        want = call(Plain, *outputs, *labels, **keywords)
        touching(outputs, want @ weights if unreduced else want).backward()

        outputs = shared(x[own], y[own])
        own_keywords = keywords | ({"mask": mask[own]} if "mask" in keywords else {})
        got = call(G, *outputs, *labels[:, own], **own_keywords, batch_group=dist.group.WORLD)
        touching(outputs, got @ weights[own] * size if unreduced else got).backward()

        torch.testing.assert_close(got, want[own] if unreduced else want, msg=f"{name} {keywords}")
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, msg=f"{name} {keywords}")
            ours.grad = theirs.grad = None


def check_targets_count_this_ranks_keys(device):
    size, rank = dist.get_world_size(), dist.get_rank()
    queries, keys = torch.randn(size, 3, 4).to(device), torch.randn(size, 5, 4).to(device)
    target = torch.randint(5, (size, 3)).to(device)
    whole = (target + 5 * torch.arange(size, device=device)[:, None]).flatten()
    for symmetric in (False, True):
        module = gpuloss.InfoNCELoss(scale=2.0, symmetric=symmetric, batch_group=dist.group.WORLD)
        want = info_nce(queries.flatten(0, 1), keys.flatten(0, 1), whole, 2.0, symmetric).mean()
        torch.testing.assert_close(
            copy.deepcopy(module)(queries[rank], keys[rank], target[rank]), want
        )


def check_halves_and_special_values(device):
    size, rank, group = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    x, labels = torch.randn(size, 6, 4).to(device, torch.bfloat16), torch.arange(6).to(device) // 2
    own, exact = x[rank].clone().requires_grad_(), x.double().requires_grad_()
    got = G.supcon_loss(own, labels, batch_group=group)
    want = Plain.supcon_loss(exact.flatten(0, 1), labels.repeat(size))
    (got + want * size).backward()
    assert got.dtype == torch.float32
    assert error(got, want) < 1e-5
    assert error(own.grad, exact.grad[rank]) < 2**-6
    unique = torch.arange(6, device=device) + 6 * rank
    for function in (G.fast_ap_loss, G.supcon_loss, G.nt_xent_loss):
        assert function(own, unique, batch_group=group) == 0
        assert function(own, unique * 0, batch_group=group).abs() < 1e-6
        assert function(own * (torch.nan if rank == 0 else 1), unique, batch_group=group).isnan()


def check_that_all_ranks_refuse(_device):
    rank, group, labels = dist.get_rank(), dist.group.WORLD, torch.arange(4)
    for x in [
        torch.ones(4, 3 + rank),
        torch.ones(4, 3, requires_grad=rank == 1),
        torch.ones(4, 3, dtype=torch.float64 if rank else torch.float32),
    ]:
        with pytest.raises(ValueError, match="every rank of batch_group needs the same"):
            G.fast_ap_loss(x, labels, batch_group=group)
    x = torch.ones(4, 3)
    for call in [
        lambda: G.info_nce_loss(x, x, symmetric=rank == 1, batch_group=group),
        lambda: (G.supcon_loss if rank else G.nt_xent_loss)(x, labels, 0.1, batch_group=group),
        lambda: G.siglip_loss(x, x, 1, 0, divisor=2 + rank, batch_group=group),
    ]:
        with pytest.raises(ValueError, match="every rank of batch_group needs the same"):
            call()
    assert G.info_nce_loss(x, x, scale=float("nan"), batch_group=group).isnan()
    with pytest.raises(RuntimeError, match=r"torch\.func cannot"):
        torch.func.grad(lambda x: G.supcon_loss(x, labels, batch_group=group))(x)
    with pytest.raises(IndexError, match="this rank's keys"):
        G.info_nce_loss(torch.ones(4, 3), torch.ones(4, 3), labels + 1, batch_group=group)


def work(device):
    checks = [
        check_parameter_gradients_under_ddp,
        check_targets_count_this_ranks_keys,
        check_halves_and_special_values,
    ]
    checks += [check_that_all_ranks_refuse] if device == "cpu" else []
    for mode, check in itertools.product(("native", "torch"), checks):
        torch.manual_seed(0)
        with gpuloss.backend(mode):
            check(device)


@worlds
def test_batch_group(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)
