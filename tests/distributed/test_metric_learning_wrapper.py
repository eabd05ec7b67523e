"""The swaps for pytorch-metric-learning in that library's wrapper for several ranks."""

import importlib

import pytest
import torch
import torch.distributed as dist
from compare import value_and_gradients
from pytorch_metric_learning import losses
from ranks import spawn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.nn.functional import all_reduce

import gpuloss
from gpuloss.integrations import pytorch_metric_learning as swaps
from gpuloss.integrations._metric_learning import VERSION_2

NAMES = ["NTXentLoss", "SupConLoss", "MultiSimilarityLoss"]
LOCAL = {"efficient": True} if VERSION_2 else {"objective": "local_anchor"}


def gather_with_gradient(x, _axis, _group):
    own = [x * (rank == dist.get_rank()) for rank in range(dist.get_world_size())]
    return all_reduce(torch.cat(own))


def work(device):
    path = "utils.distributed" if VERSION_2 else "distributed"
    wrap = importlib.import_module(f"pytorch_metric_learning.{path}").DistributedLossWrapper
    # Version 3 gathers by a function that torch 2.11 lacks, and whose kind crashes gloo on CUDA.
    if not hasattr(collectives, "all_gather_single") or str(device).startswith("cuda"):
        collectives.all_gather_single = gather_with_gradient
    torch.manual_seed(0)
    rows = torch.randn(2, 9, 5, dtype=torch.float64).to(device)
    classes, rank = torch.randint(4, (2, 9)).to(device), dist.get_rank()
    x, labels = rows[rank], classes[rank]

    def results(loss):
        memory = losses.CrossBatchMemory(loss, 5, 24).to(device, torch.float64)
        wrapped = [wrap(loss), wrap(loss, **LOCAL), wrap(memory), wrap(memory)]
        wrapped += [] if VERSION_2 else [wrap(memory, **LOCAL)]
        return [value_and_gradients(each, [x, labels]) for each in wrapped]

    for mode in ("native", "auto"):
        with gpuloss.backend(mode):
            for name in NAMES:
                got, want = (results(getattr(source, name)()) for source in (swaps, losses))
                torch.testing.assert_close(got, want)
            for name, *sizes in [("FastAPLoss",), ("ArcFaceLoss", 4, 5)]:
                ours, theirs = (getattr(source, name)(*sizes) for source in (swaps, losses))
                ours.load_state_dict(theirs.state_dict())
                got, want = (
                    value_and_gradients(wrap(each.to(device, x.dtype)), [x, labels])
                    for each in (ours, theirs)
                )
                torch.testing.assert_close(got, want)
            # The library's FastAP takes no gallery.
            whole = gpuloss.FastAPLoss(reduction="none")(rows.flatten(0, 1), classes.flatten())
            got = wrap(swaps.FastAPLoss(), **LOCAL)(x, labels)
            torch.testing.assert_close(got, 2 * whole.view(2, 9)[rank].mean())


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_distributed_loss_wrapper(place, tmp_path):
    spawn(work, 2, "gloo", place, tmp_path)
