"""The losses with one positive, at sizes where Hopper runs them inside its own product."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    halves,
    has_own_products,
    value_and_gradients,
    widened,
)
from table import BY_NAME, classes, logit_scale, nce, short_rows

from gpuloss import functional as G

pytestmark = pytest.mark.cuda
LEARNED = [
    nce("info_nce", extra={"scale": logit_scale}),
    nce("clip", {"symmetric": True}, {"scale": logit_scale}),
    BY_NAME["siglip"],
]
learned = pytest.mark.parametrize("case", LEARNED, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _on_hopper():
    if not has_own_products():
        pytest.skip("other cards round their scores")


def inputs_of(case, rows, keys, depth, dtype, scale):
    shared = torch.randn(max(rows, keys), depth, device="cuda")
    sides = [
        F.normalize(shared + 2 * torch.randn_like(shared))[:count].to(dtype)
        for count in (rows, keys)
    ]
    return [*sides, *torch.tensor([scale, -4.0], device="cuda")][: len(case.makers)]


def assert_unrounded(case, inputs, **keywords):
    """A rounded score would cost the value 1e-3, and a slope several of its own roundings."""
    got = value_and_gradients(case, inputs, torch.ones_like, **keywords)
    want = value_and_gradients(case.expected, [*map(widened, inputs)], torch.ones_like, **keywords)
    for ours, exact in zip(got, want, strict=True):
        assert error(ours, exact) <= (1e-4 if ours.dim() < 2 else 2 * torch.finfo(ours.dtype).eps)
    return got


@learned
@halves
@pytest.mark.parametrize("scale", [100.0, 14.0, -30.0, 0.0])
@pytest.mark.parametrize("shape", [(2049, 2049, 136), (100, 24001, 250), (9001, 9217, 8)], ids=str)
def test_scores_are_not_rounded(case, shape, scale, dtype):
    inputs = inputs_of(case, *shape, dtype, scale)
    mask = torch.rand(shape[0], device="cuda") < 0.8
    got = assert_unrounded(case, inputs, divisor=512)
    assert_same_bits(value_and_gradients(case, inputs, torch.ones_like, divisor=512), got)
    assert_unrounded(case, inputs, mask=mask, divisor=512)


@learned
def test_logits_far_apart(case):
    """Most rows and columns then lie far below their neighbours."""
    inputs = inputs_of(case, 2100, 2100, 128, torch.bfloat16, 50.0)
    for side in inputs[:2]:
        side *= 2.0 ** torch.randint(-4, 5, (len(side), 1), device="cuda")
    assert_accurate(case, inputs)


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_tiny_loss_keeps_its_digits(symmetric):
    rows = torch.eye(1024, device="cuda", dtype=torch.bfloat16)
    got = G.info_nce_loss(rows, rows, scale=60.0, symmetric=symmetric)
    assert got.item() == pytest.approx(1023 * math.exp(-60), rel=1e-4, abs=0)


@learned
@pytest.mark.parametrize("index", [0, 1, 2])
def test_nan_shows(case, index):
    inputs = inputs_of(case, 2100, 2200, 128, torch.bfloat16, 5.0)
    inputs[index].view(-1)[-1] = torch.nan
    value, gradient, *_ = value_and_gradients(case, inputs)
    assert value.isnan()
    assert gradient.isnan().any()


def test_many_queries_of_few_keys():
    case = nce("few", makers=(short_rows, short_rows, classes))
    queries, keys, target = case.inputs((70001, 1024), torch.bfloat16, "cuda")
    mask = target % 5 != 0
    queries[~mask] = torch.nan
    got = value_and_gradients(case, [queries, keys[:7], target % 7], mask=mask)
    want = value_and_gradients(
        case.expected, [queries.double().nan_to_num(), keys[:7].double(), target % 7], mask=mask
    )
    assert all(error(a, b) < 2**-6 for a, b in zip(got, want, strict=True))
