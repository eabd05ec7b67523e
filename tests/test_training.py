"""Whole training runs, where a small bias in a gradient would add up."""

import copy

import torch
from compare import error
from table import cases

from examples import train_embeddings


def train(model, criterion, features, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses = []
    for _ in range(40):
        loss = criterion(model(features), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@cases()
def test_training_follows_torch(case, device):
    features, target = case.inputs((48, 12), torch.float64, device)
    layers = torch.nn.Linear(12, 12), torch.nn.Softplus()
    ours = torch.nn.Sequential(*layers).to(device, torch.float64)
    theirs = copy.deepcopy(ours)
    got = train(ours, case.module(**case.options), features, target)
    want = train(theirs, case.expected, features, target)
    assert got[-1] < got[0]
    assert error(got, want) < 1e-9
    assert error(ours[0].weight, theirs[0].weight) < 1e-9


def test_example_learns_to_retrieve(capsys):
    train_embeddings.main()
    precisions = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert precisions[0] < 0.2
    assert precisions[-1] > 0.9
