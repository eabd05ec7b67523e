import dataclasses

import pytest
import torch
from compare import assert_accurate, assert_same_bits, error, modes, reductions, value_and_gradients
from pytorch_metric_learning.losses import FastAPLoss
from table import BY_NAME, cases

import gpuloss
from gpuloss.functional import fast_ap_loss


def with_bins(case, bins):
    return dataclasses.replace(case, options={**case.options, "num_bins": bins})


@pytest.mark.parametrize("bins", [1, 10, 37])
@pytest.mark.parametrize("shape", [(40, 8), (300, 64)], ids=str)
def test_equals_pytorch_metric_learning(bins, shape, device):
    inputs = BY_NAME["fast_ap"].inputs(shape, torch.float64, device)
    got = value_and_gradients(gpuloss.FastAPLoss(bins), inputs)
    want = value_and_gradients(FastAPLoss(bins), inputs)
    # Its bin positions are float32.
    assert max(error(a, b) for a, b in zip(got, want, strict=True)) < 1e-5


@cases(only="binned")
@pytest.mark.parametrize("bins", [1, 2, 21, 22, 23, 200, 1024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_bin_counts(case, bins, dtype, device):
    inputs = case.inputs((30 if dtype == torch.float32 else 70, 5), dtype, device)
    # With many bins some pair lies close to one, where the gradient jumps.
    floor = 1e-2 if bins > 100 else None
    assert_accurate(with_bins(case, bins), inputs, floor=floor, reduction="none")


@modes
@pytest.mark.parametrize(("binning", "want"), [("edges", 0.0), ("centers", 0.5)])
def test_perfect_ranking_with_duplicates(mode, binning, want, device):
    inputs = [torch.eye(3, device=device)[[0, 0, 1, 2]], torch.tensor([0, 0, 1, 2], device=device)]
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(fast_ap_loss, inputs, binning=binning)
    assert value.item() == pytest.approx(want, abs=1e-6)
    assert gradient.isfinite().all()


@modes
@pytest.mark.parametrize(("binning", "want"), [("edges", 0.0), ("centers", 1.0)])
@pytest.mark.parametrize("rows", [1, 5])
def test_no_positive_pair(mode, binning, want, rows, device):
    inputs = [torch.randn(rows, 4, device=device), torch.arange(rows, device=device)]
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(fast_ap_loss, inputs, binning=binning)
    assert value == want
    assert gradient.eq(0).all()


@cases(only="binned")
@modes
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_zero_row_stays_at_the_origin_without_a_gradient(case, mode, dtype, device):
    x, labels = case.inputs((12, 4), dtype, device)
    x[0] = 0
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(case, [x, labels])
    want_value, want_gradient = value_and_gradients(case.expected, [x.double(), labels])
    assert error(value, want_value) < 1e-5
    assert gradient[0].eq(0).all()
    assert error(gradient[1:], want_gradient[1:]) < (1e-3 if dtype == torch.float16 else 1e-4)


@cases(only="binned")
@reductions
def test_rows_shorter_than_the_normalising_floor(case, reduction, device):
    x, labels = case.inputs((300, 6), torch.float64, device)
    x[[0, 7, 290]] *= 2e-13
    assert_accurate(case, [x, labels], reduction=reduction)


def test_a_row_that_rounds_to_the_floor(device):
    x, labels = torch.randn(12, 4, device=device), torch.arange(12, device=device) % 3
    x[0] = torch.tensor([1e-12, 0, 0, 0])
    assert_accurate(with_bins(BY_NAME["fast_ap"], 7), [x, labels])


@cases(only="binned")
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**100), (torch.float64, 2.0**700)])
def test_lengths_that_overflow_when_squared(case, dtype, scale, device):
    x, labels = case.inputs((12, 6), dtype, device)
    value, gradient = value_and_gradients(case, [x * scale, labels])
    torch.testing.assert_close([value, gradient * scale], value_and_gradients(case, [x, labels]))


@cases(only="binned")
@modes
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 1, 2, 3], [0]], ids=str)
def test_nan_embedding_gives_nan(case, mode, bad, labels, device):
    x = torch.randn(len(labels), 3, device=device)
    x[0, 2] = bad
    with gpuloss.backend(mode):
        value, gradient = value_and_gradients(case, [x, torch.tensor(labels, device=device)])
    assert value.isnan()
    assert len(labels) == 1 or gradient.isnan().any()


def test_labels_of_any_dtype_and_size(device):
    x, labels = BY_NAME["fast_ap"].inputs((30, 5), device=device)
    want = value_and_gradients(fast_ap_loss, [x, labels])
    signed_zeros = torch.where(torch.arange(30, device=device) % 2 == 0, -0.0, 0.0)
    for other in [
        labels + 2**62,  # equal as float64
        labels << 32,  # equal as int32
        -labels - 1,
        labels.to(torch.uint64),
        labels.to(torch.uint16),
        labels.to(torch.uint8),
        labels.int(),
        torch.where(labels == 0, signed_zeros, labels / 8),
    ]:
        assert_same_bits(value_and_gradients(lambda x, y=other: fast_ap_loss(x, y), [x]), want)


def far_from_every_bin(rows, depth):
    """Distances near 0.7 within a class and 2 between classes, so never near a third of 4."""
    labels = torch.randint(rows // 16, (rows,), device="cuda")
    centers = torch.randn(rows // 16, depth, device="cuda")
    return [centers[labels] + 0.73 * torch.randn(rows, depth, device="cuda"), labels]


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1536, 512), (2049, 515), (4500, 768)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_split_products_keep_float32_accuracy(shape, reduction):
    case, inputs = with_bins(BY_NAME["fast_ap"], 3), far_from_every_bin(*shape)
    mask = torch.rand(shape[0], device="cuda") < 0.9
    assert_accurate(case, inputs, reduction=reduction, mask=mask)
    inputs[0][[5, -1]] *= 1e-14
    assert_accurate(case, inputs, floor=1e-2, reduction=reduction)


@cases(only="binned")
@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(4100, 16), (4100, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_several_strips_of_random_rows(case, shape, dtype):
    assert_accurate(case, case.inputs(shape, dtype, "cuda"), floor=1e-2)


@pytest.mark.cuda
def test_stays_accurate_when_float16_sums_are_allowed(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_accurate(with_bins(BY_NAME["fast_ap"], 3), far_from_every_bin(1536, 512))


@pytest.mark.cuda
def test_follows_a_lowered_matmul_precision():
    inputs = far_from_every_bin(2048, 512)
    exact = value_and_gradients(fast_ap_loss, inputs, num_bins=3)
    torch.set_float32_matmul_precision("high")
    try:
        lowered = value_and_gradients(fast_ap_loss, inputs, num_bins=3)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < error(lowered[1], exact[1].double()) < 1e-2


@pytest.mark.cuda
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_memory_is_far_below_the_score_matrix(reduction):
    rows = 32768
    inputs = BY_NAME["fast_ap"].inputs((rows, 32), device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    value_and_gradients(fast_ap_loss, inputs, reduction=reduction)
    assert torch.cuda.max_memory_allocated() - before < rows * rows * 4 / 6
