"""`check.py DEVICE` compares the probes with torch, beside a library that has only them."""

import itertools
import sys

import torch
import torch.nn.functional as F

__import__("_C")
DEVICE, NONE, SUM = sys.argv[1], 0, 2
ON_GPU = DEVICE == "cuda"
# Classes are on axis 1. On a GPU these reach each kind of kernel.
SHAPES = [(5, 1), (9, 37), (2, 5, 6, 4), (3, 300, 2, 1)]
SHAPES += [(40, 4099), (2, 70001), (140, 131072), (9000, 19), (3, 19, 64, 64)] * ON_GPU


def columns_of(x):
    return torch.arange(x.shape[1], device=DEVICE).view(-1, *[1] * (x.dim() - 2))


def shifted(x, target):
    columns = columns_of(x)
    logits = x * (1 + columns % 5 / 4) - 2 * (columns == target.unsqueeze(1))
    return F.cross_entropy(logits, target, reduction="none")


def by_column(x, q):
    return (x.softmax(1) * (1 + columns_of(x) % 7) * q).sum(1)


def results(function, inputs, upstream):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    value = function(*inputs)
    return value, *torch.autograd.grad(value, [x for x in inputs if x.requires_grad], upstream)


def compare(oracle, inputs, parameters, code):
    def fused(*inputs):
        call = (oracle.__name__, inputs, parameters, 1, code, None, None, None, wide)
        return torch.ops.gpuloss.loss(*call)

    def plain(*inputs):
        return oracle(*inputs).sum() if code == SUM else oracle(*inputs)

    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    upstream = torch.rand_like(plain(*exact), dtype=wide) + 0.5
    want = results(plain, exact, upstream.double())
    with torch.no_grad():
        alone = fused(*inputs)
    for got, right in zip(
        (alone, *results(fused, inputs, upstream)), (want[0], *want), strict=True
    ):
        bound = 1e-2 if got.dtype == torch.bfloat16 else 1e-5
        shapes = [list(x.shape) for x in inputs]
        assert (got - right).norm() <= bound * right.norm() + 1e-6, (
            oracle,
            shapes,
            got.dtype,
            code,
        )


torch.manual_seed(0)
for shape, dtype, code in itertools.product(
    SHAPES, (torch.bfloat16, torch.float32, torch.float64), (NONE, SUM)
):
    x = torch.randn(shape, device=DEVICE).to(dtype)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)
    compare(shifted, [x, target], [-100, 0, 0, 1, 0], code)
    pixel = [1] * (len(shape) - 2)
    for sizes in (shape, (*shape[:2], *pixel), (shape[1], *pixel), (1, *shape[1:])):
        compare(by_column, [x, torch.rand(sizes, device=DEVICE).to(dtype)], [1], code)
print("right")
