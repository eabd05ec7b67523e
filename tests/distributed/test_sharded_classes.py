"""ArcFace and CosFace with vocab_group, against one process with every class."""

import itertools

import pytest
import torch
import torch.distributed as dist
from compare import value_and_gradients
from ranks import spawn, worlds
from table import BY_NAME

import gpuloss
from gpuloss import functional as G

SPLITS = {1: [[0, 11]], 2: [[0, 6, 11], [0, 1, 11]], 3: [[0, 1, 2, 11]]}


def check_values_and_gradients(device):
    size, rank, group = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    x, weight = torch.randn(2, 11, 5, dtype=torch.float64).to(device)
    labels, mask = torch.randperm(11).to(device) % 9, (torch.rand(11) < 0.7).to(device)
    options = [{}, {"mask": mask, "divisor": 3}, {"reduction": "sum"}, {"reduction": "none"}]
    cases = [BY_NAME["arcface"], BY_NAME["cosface"]]
    for case, edges, keywords, turned in itertools.product(
        cases, SPLITS[size], options, (False, True)
    ):
        place = size - 1 - rank if turned else rank
        own = slice(*edges[place : place + 2])
        shard = {"vocab_group": group, "vocab_start": own.start if turned else None}
        want = value_and_gradients(case.expected, [x, weight, labels], **keywords)
        rows, given = x.clone(), labels.clone()
        if "mask" in keywords:
            rows[~mask], given[~mask] = torch.nan, -100
        got = value_and_gradients(case, [rows, weight[own], given], **keywords, **shard)
        torch.testing.assert_close(got, [*want[:2], want[2][own]])


def check_that_all_ranks_refuse(_device):
    x, labels, group = torch.randn(4, 3), torch.arange(4), dist.group.WORLD
    with pytest.raises(ValueError, match="every rank of vocab_group needs the same"):
        G.arcface_loss(x, x, labels.roll(dist.get_rank()), vocab_group=group)
    with pytest.raises(IndexError, match="out of bounds"):
        gpuloss.CosFaceLoss(1, 3, vocab_group=group)(x, labels)


def work(device):
    checks = [check_values_and_gradients] + [check_that_all_ranks_refuse] * (device == "cpu")
    for mode, check in itertools.product(("native", "torch"), checks):
        torch.manual_seed(0)
        with gpuloss.backend(mode):
            check(device)


@worlds
def test_sharded_classes(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)
