"""Pointwise losses on rows that do not fill aligned tiles, which a GPU lays end to end."""

import pytest
import torch
from compare import assert_accurate, floats, leaves, reductions, upstream_for, value_and_gradients
from layouts import LAYOUTS
from table import BY_NAME
from two_passes import in_two_passes

SHAPES = [(2501, 2), (1700, 3), (613, 8), (201, 31), (37, 255), (5, 1027)]


def names(*chosen):
    return pytest.mark.parametrize("case", [BY_NAME[name] for name in chosen], ids=chosen)


def shapes_for(device):
    return SHAPES if device.type == "cuda" else SHAPES[1:2]


@names("bce_weighted", "bce_logits_balanced", "ppo", "zero_inflated")
@floats
@reductions
def test_last_input_per_column_or_per_row(case, dtype, reduction, device):
    for rows, width in shapes_for(device):
        for own in [(width,), (rows, 1)]:
            inputs = case.inputs((rows, width), dtype, device)
            inputs[-1] = case.inputs((max(rows, width),), dtype, device)[-1][: own[0]].view(own)
            assert_accurate(case, inputs, reduction=reduction)


@names("mse_fixed_weight", "huber_weighted", "bce_logits_weighted", "ppo", "negative_binomial")
@pytest.mark.parametrize("layout", ["contiguous", "offset", "unaligned_slice"])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32], ids=str)
def test_a_mean_with_a_mask_per_column_or_per_row(case, layout, mask_dtype, device):
    for rows, width in shapes_for(device):
        inputs = [LAYOUTS[layout](x) for x in case.inputs((rows, width), device=device)]
        for own in [(width,), (rows, 1)]:
            mask = (torch.arange(own[0], device=device) % 3 != 1).view(own).to(mask_dtype)
            assert_accurate(case, inputs, mask=mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
def test_sliced_integer_targets(dtype, device):
    case = BY_NAME["mse"]
    for shape in shapes_for(device):
        x, y = case.inputs(shape, device=device)
        y = LAYOUTS["unaligned_slice"]((3 * y).to(dtype))
        got, want = (value_and_gradients(case, [x, target])[:2] for target in (y, y.float()))
        torch.testing.assert_close(got, want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_try_reads_the_same_elements(reduction, device):
    """Some rates overflow float32, but not their products with the upstream gradient."""
    case = BY_NAME["poisson"]
    function = case if reduction == "mean" else in_two_passes(case)

    def upstream(value):
        return (upstream_for(value[:, :1] if value.dim() else value) / 8).expand_as(value)

    for shape in shapes_for(device):
        x, y = case.inputs(shape, device=device)
        x[::7, 1] = 89
        got, want = (
            value_and_gradients(f, [x.to(dtype), y[0].to(dtype)], upstream, reduction=reduction)[1]
            for f, dtype in [(function, torch.float32), (case.expected, torch.float64)]
        )
        torch.testing.assert_close(
            got.double(), want, rtol=1e-5, atol=1e-6 if reduction == "none" else 1e-9
        )


@pytest.mark.cuda
@names("mse", "bce_logits_balanced", "negative_binomial", "zero_inflated")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_step_is_one_pass(case, layout, dtype):
    *inputs, last = case.inputs((301, 77), dtype, "cuda")
    inputs = leaves([*map(LAYOUTS[layout], inputs), last.view(-1)[:77]])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        case(*inputs)
        torch.cuda.synchronize()
    assert not [event.name for event in profile.events() if "pointwise_forward" in event.name]
