"""The overlap losses with batch_group, against one process with the whole batch."""

import copy
import itertools

import torch
import torch.distributed as dist
from compare import error
from ranks import spawn, worlds
from segmentation import COMBINED, DICE, SUMS, TVERSKY, labels, scores
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpuloss

SHAPE = (7, 4, 9, 8)
SPLITS = {1: [0, 7], 2: [0, 5, 7], 3: [0, 1, 1, 7]}


def work(device):
    torch.manual_seed(0)
    rank, group = dist.get_rank(), dist.group.WORLD
    own = slice(*SPLITS[dist.get_world_size()][rank : rank + 2])
    x, y = scores(SHAPE, torch.float64).to(device), labels(SHAPE).to(device)
    y[0], y[1:, 2] = 0, -100  # the first rank lacks some classes
    whole = nn.Conv2d(4, 4, 1).to(device, torch.float64)
    shared = DistributedDataParallel(copy.deepcopy(whole))
    weighted = {"weight": torch.rand(4).to(device), "include_background": False}
    calls = [
        (SUMS, {}),
        (DICE, {"absent": "skip"}),
        (DICE, {"reduction": "none", **weighted}),
        (TVERSKY, {"divisor": 3.0, "activation": "sigmoid"}),
        (COMBINED, weighted),
        (COMBINED, {"activation": "sigmoid", "reduction": "sum"}),
    ]
    for mode, (case, options) in itertools.product(("native", "torch"), calls):
        whole.zero_grad(), shared.zero_grad()
        with gpuloss.backend(mode):
            got = case(shared(x[own]), y[own], batch=True, batch_group=group, **options)
        want = case.expected(whole(x), y, batch=True, **options)
        got.square().sum().backward(), want.square().sum().backward()
        assert error(got, want) < 1e-12
        assert error(shared.module.weight.grad, whole.weight.grad) < 1e-12
    module = gpuloss.DiceCrossEntropyLoss(batch=True, batch_group=group)
    assert copy.deepcopy(module).batch_group is group
    assert module(x[own].bfloat16(), y[own]).dtype == torch.float32


@worlds
def test_batch_group(size, backend, place, tmp_path):
    spawn(work, size, backend, place, tmp_path)
