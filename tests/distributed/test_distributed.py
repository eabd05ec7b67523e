"""DistributedDataParallel and DTensor, on several processes."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import spawn
from table import BY_NAME, CASES, kept_weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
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
    """Shards differ in their size, their weights and their ignored rows."""
    for case, rows in itertools.product(CASES, (8, 7)):
        if case.name.startswith(("multi_margin", "multilabel_margin")) or case.engine == "strips":
            continue  # DTensor has no rule for their ops
        inputs = case.inputs((rows, 12))
        if case.counted is kept_weights:
            inputs[1][:3] = -100
        want = case.expected(inputs[0].requires_grad_(), *inputs[1:])
        sharded = [
            distribute_tensor(x.detach(), mesh, [Shard(0) if len(x) == rows else Replicate()])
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
    logits = torch.randn(6, 8, requires_grad=True)
    for weight, second in [(None, -100), (torch.rand(8), 2)]:  # torch 2.11 fails with both
        classes = torch.tensor([1, second, 7, 3, 4, 0])
        want = F.cross_entropy(logits, classes, weight)
        sharded = distribute_tensor(logits.detach(), mesh, [Shard(1)]).requires_grad_()
        with loss_parallel(), CommDebugMode() as exchanges:
            got = gpuloss.functional.cross_entropy(sharded, classes, weight)
            got.backward()
        assert all("all_reduce" in str(op) for op in exchanges.get_comm_counts())
        torch.testing.assert_close(got.full_tensor(), want)
        torch.testing.assert_close(sharded.grad.full_tensor(), *torch.autograd.grad(want, logits))


def check_options_under_loss_parallel(mesh):
    for name in ("ce_smoothed", "ce_capped_both", "ce_soft", "js", "distillation"):
        case = BY_NAME[name]
        inputs = case.inputs((6, 8))
        want = case.expected(inputs[0].requires_grad_(), *inputs[1:])
        sharded = [
            distribute_tensor(x.detach(), mesh, [Shard(1) if x.dim() == 2 else Replicate()])
            for x in inputs
        ]
        sharded[0].requires_grad_()
        with loss_parallel():
            case(*sharded).full_tensor().backward()
        got = sharded[0].grad.full_tensor()
        torch.testing.assert_close(got, *torch.autograd.grad(want, inputs[0]), msg=name)


def check_rows_beside_sharded_classes(place):
    mesh = init_device_mesh(place, (2, 2))
    logits, classes = torch.randn(6, 8, requires_grad=True), torch.tensor([1, -100, -100, 3, 4, 0])
    weight = torch.rand(8)
    for smoothing in (0.0, 0.2):
        want = F.cross_entropy(logits, classes, weight, label_smoothing=smoothing)
        sharded = distribute_tensor(logits.detach(), mesh, [Shard(0), Shard(1)]).requires_grad_()
        got = gpuloss.functional.cross_entropy(
            sharded,
            distribute_tensor(classes, mesh, [Shard(0), Replicate()]),
            distribute_tensor(weight, mesh),
            label_smoothing=smoothing,
        ).full_tensor()
        got.backward()
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(sharded.grad.full_tensor(), *torch.autograd.grad(want, logits))


def work_on_a_grid(place):
    torch.manual_seed(0)
    with gpuloss.backend("auto"):
        check_rows_beside_sharded_classes(place)


def work(place):
    torch.manual_seed(0)
    check_data_parallel(dist.get_rank())
    mesh = init_device_mesh(place, (2,))
    with gpuloss.backend("auto"):
        check_sharded_rows(mesh)
        check_sharded_classes(mesh)
        check_options_under_loss_parallel(mesh)


def test_two_processes(tmp_path):
    spawn(work, 2, "gloo", "cpu", tmp_path)


def test_four_processes(tmp_path):
    spawn(work_on_a_grid, 4, "gloo", "cpu", tmp_path)
