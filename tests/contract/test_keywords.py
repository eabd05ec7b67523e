"""mask, divisor and out_dtype."""

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    floats,
    leaves,
    modes,
    reductions,
    value_and_gradients,
)
from table import cases

import gpuloss


def random_mask(shape, device):
    return (torch.rand(shape) < 0.6).to(device)


@cases(only="sample")
@reductions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_mask_of_every_dtype(case, reduction, dtype, device):
    for shape in [(23, 68), (23, 67)]:
        inputs, mask = (
            case.inputs(shape, dtype, device),
            random_mask(case.term_shape(shape), device),
        )
        for mask_dtype in [
            torch.bool,
            torch.int32,
            torch.int64,
            torch.half,
            torch.float,
            torch.double,
        ]:
            assert_accurate(case, inputs, reduction=reduction, mask=mask.to(mask_dtype))


@cases("pointwise", "rowwise", without="matrix")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_mask_broadcasts(case, reduction, device):
    inputs = case.inputs((5, 8, 12), device=device)
    terms = case.term_shape((5, 8, 12))
    for shape in [(), terms[1:], (*terms[:-1], 1), (5, *[1] * (len(terms) - 1))]:
        mask = random_mask(shape, device)
        mask.view(-1)[0] = True
        assert_accurate(case, inputs, reduction=reduction, mask=mask)


@cases("pointwise", "rowwise")
@modes
@reductions
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_masked_elements_reach_nothing(case, mode, reduction, bad, device):
    inputs, mask = case.inputs(device=device), random_mask(case.term_shape(), device)
    spoiled = [x.clone() for x in inputs]
    for x in spoiled:
        if x.shape[0] == len(mask):
            x[~mask] = bad if x.is_floating_point() else 1 << 40
    with gpuloss.backend(mode):
        got, want = (
            value_and_gradients(case, x, reduction=reduction, mask=mask) for x in (spoiled, inputs)
        )
    assert_same_bits(got, want)
    assert all(gradient[~mask].eq(0).all() for gradient in got[1:] if len(gradient) == len(mask))


@cases()
@modes
@pytest.mark.parametrize("divisor", [None, 0, 3.0, torch.zeros((), requires_grad=True)])
def test_mean_of_nothing_kept_is_zero(case, mode, divisor, device):
    mask = torch.zeros(case.term_shape(), dtype=torch.bool, device=device)
    with gpuloss.backend(mode):
        results = value_and_gradients(case, case.inputs(device=device), mask=mask, divisor=divisor)
    assert all(result.eq(0).all() for result in results)


@cases()
@modes
@pytest.mark.parametrize("masked", [False, True])
def test_divisor(case, mode, masked, device):
    inputs = case.inputs((15, 12), device=device)
    mask = random_mask(case.term_shape((15, 12)), device) if masked else None
    tensors = [torch.tensor(40, device=device), torch.tensor(2.5, device=device), torch.tensor(9)]
    with gpuloss.backend(mode):
        for divisor in [7, 0.25, *tensors]:
            assert_accurate(case, inputs, mask=mask, divisor=divisor)


@cases(only="sample")
def test_divisor_has_a_gradient(case, device):
    inputs = leaves(case.inputs((15, 12), torch.float64, device))
    divisor = torch.tensor(3.0, dtype=torch.float64, device=device, requires_grad=True)
    got, want = (
        torch.autograd.grad(f(*inputs, divisor=divisor), [inputs[0], divisor])
        for f in (case, case.expected)
    )
    torch.testing.assert_close(got, want)


@cases(only="sample")
@floats
@reductions
def test_out_dtype(case, dtype, reduction, device):
    inputs = case.inputs((15, 12), torch.bfloat16, device)

    def function(*inputs, **keywords):
        return case(*inputs, out_dtype=dtype, **keywords)

    value, *_ = assert_accurate(case, inputs, function, reduction=reduction)
    assert value.dtype == dtype
