"""DistributedDataParallel and DTensor, on two processes."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import spawn
from table import CASES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import gpuloss


def check_data_parallel(rank):
    features, classes = torch.randn(2, 6, 5), torch.randint(4, (2, 6))
    model = torch.nn.Linear(5, 4)
    loss = F.cross_entropy(model(features.flatten(0, 1)), classes.flatten())
    want = torch.autograd.grad(loss, model.weight)[0]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    criterion = gpuloss.CrossEntropyLoss()
    with gpuloss.backend("native"):
        criterion(parallel(features[rank]), classes[rank]).backward()
    torch.testing.assert_close(model.weight.grad, want)


def check_sharded_rows(mesh):
    for case in CASES:
        # torch's own op decides these, and lacks a rule for them or averages the shards' means.
        if case.name.startswith(("multi_margin", "multilabel_margin")) or case.engine == "strips":
            continue
        if case.name in ("nll_weighted", "ce_weighted", "ce_smoothed", "ce_both"):
            continue
        inputs = case.inputs((8, 12))
        want = case.expected(inputs[0].requires_grad_(), *inputs[1:])
        sharded = [
            distribute_tensor(x.detach(), mesh, [Shard(0) if len(x) == 8 else Replicate()])
            for x in inputs
        ]
        sharded[0].requires_grad_()
        got = case(*sharded)
        assert isinstance(got, DTensor), case.name
        torch.testing.assert_close(got.full_tensor(), want, msg=case.name)
        (gradient,) = torch.autograd.grad(got.full_tensor(), sharded[0])
        torch.testing.assert_close(
            gradient.full_tensor(), torch.autograd.grad(want, inputs[0])[0], msg=case.name
        )


def check_sharded_classes(mesh):
    logits, classes = torch.randn(6, 8), torch.randint(8, (6,))
    with loss_parallel():
        got = gpuloss.functional.cross_entropy(distribute_tensor(logits, mesh, [Shard(1)]), classes)
    torch.testing.assert_close(got.full_tensor(), F.cross_entropy(logits, classes))


def work(place):
    torch.manual_seed(0)
    check_data_parallel(dist.get_rank())
    mesh = init_device_mesh(place, (2,))
    with gpuloss.backend("auto"):
        check_sharded_rows(mesh)
        check_sharded_classes(mesh)


def test_two_processes(tmp_path):
    spawn(work, 2, "gloo", "cpu", tmp_path)
