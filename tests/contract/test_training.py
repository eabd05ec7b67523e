"""Whole training runs, where a small bias in a gradient would add up."""

import copy

import torch
from compare import error
from table import cases


def train(model, criterion, features, rest):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(40):
        loss = criterion(model(features), *rest)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@cases()
def test_training_follows_torch(case, device):
    features, *rest = case.inputs((48, 12), torch.float64, device)
    layers = torch.nn.Linear(12, 12), torch.nn.Sigmoid()
    ours = torch.nn.Sequential(*layers).to(device, torch.float64)
    theirs = copy.deepcopy(ours)
    got = train(ours, case, features, rest)
    want = train(theirs, case.expected, features, rest)
    assert got[-1] < got[0]
    assert error(got, want) < 1e-9
    assert error(ours[0].weight, theirs[0].weight) < 1e-9


@cases("pointwise", "rowwise", without="checked")
def test_autocast_with_a_gradient_scaler(case, device):
    """The first scale overflows float16, so that step must be skipped, as with torch's loss."""
    features, *rest = case.inputs((48, 12), device=device)

    def train_in_half(criterion):
        torch.manual_seed(1)
        model = torch.nn.Sequential(torch.nn.Linear(12, 12), torch.nn.Sigmoid()).to(device)
        start = model[0].weight.detach().clone()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
        for _ in range(4):
            with torch.autocast(device.type, torch.float16):
                loss = criterion(model(features), *rest)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**10
        return model[0].weight.detach() - start

    want = train_in_half(lambda x, *rest: case.expected(x.float(), *rest))
    assert error(train_in_half(case), want) < 0.02
