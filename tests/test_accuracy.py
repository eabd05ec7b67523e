"""Values and gradients against float64, over dtypes and sizes."""

import functools

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    floats,
    leaves,
    reductions,
    value_and_gradients,
)
from table import cases

import gpuloss

# Around a packet, a tile, a warp's and a block's tiles, and the widest row that stays in registers.
BOUNDARIES = [n + step for n in (4, 16, 128, 512, 4096, 16384) for step in (-4, -1, 0, 1, 4)]
WIDTHS = sorted({1, 2, 1000, 50257, *BOUNDARIES} - {0})


@cases()
@floats
@reductions
def test_values_and_gradients(case, dtype, reduction, device):
    assert_accurate(case, case.inputs((37, 52), dtype, device), reduction=reduction)


@cases()
@floats
@reductions
@pytest.mark.parametrize("masked", [False, True])
def test_reference(case, dtype, reduction, masked, device):
    mask = (torch.rand(case.term_shape((19, 12))) < 0.7).to(device) if masked else None
    # With a keyword given, the reference runs even where torch has the loss.
    function = functools.partial(case, out_dtype=torch.promote_types(dtype, torch.float32))
    with gpuloss.backend("torch"):
        inputs = case.inputs((19, 12), dtype, device)
        assert_accurate(case, inputs, function, reduction=reduction, mask=mask)


@cases("pointwise")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_sizes_around_every_boundary(case, dtype, reduction, device):
    for size in WIDTHS[2:]:
        assert_accurate(case, case.inputs((size,), dtype, device), reduction=reduction)


@cases("rowwise")
@floats
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_widths_around_every_boundary(case, dtype, reduction, device):
    for width in WIDTHS:
        rows = 3 if width > 1000 else 35
        assert_accurate(case, case.inputs((rows, width), dtype, device), reduction=reduction)


@cases("pointwise", "rowwise")
@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(300_007, 3), (70_001, 64), (1200, 4100), (300, 16384), (270, 40000)]
)
def test_more_work_than_resident_blocks(case, shape):
    inputs = case.inputs(shape, device="cuda")
    mask = torch.rand(case.term_shape(shape), device="cuda") < 0.8
    assert_accurate(case, inputs)
    assert_accurate(case, inputs, mask=mask)
    assert_accurate(case, inputs, mask=mask, reduction="none")


@cases("strips")
@pytest.mark.parametrize("rows", [2, 3, 7, 8, 9, 255, 256, 257, 600])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_batches_around_every_boundary(case, rows, reduction, device):
    inputs = case.inputs((rows, 9), torch.float64, device)
    inputs[1][1] = inputs[1][0]
    inputs[1][-1] = -1 if rows > 2 else inputs[1][0]
    if rows == 2:  # the loss is then constant, and a relative error means nothing
        got, want = (
            value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected)
        )
        torch.testing.assert_close(got, want, rtol=0, atol=1e-8)
    else:
        assert_accurate(case, inputs, reduction=reduction)


@cases("pointwise", "rowwise")
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.float64, torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [64, 67])
def test_mixed_dtypes(case, dtypes, width, device):
    made = case.inputs((21, width), torch.float64, device)
    inputs = [x.to(dtype) for x, dtype in zip(made, dtypes, strict=True)]
    value, *gradients = assert_accurate(case, inputs, reduction="none")
    assert tuple(gradient.dtype for gradient in gradients) == dtypes
    if case.in_torch:
        assert value.dtype == case.expected(*inputs).dtype


@cases("pointwise", "rowwise")
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("first", [torch.float32, torch.float64], ids=str)
def test_integer_second_input(case, dtype, first, device):
    # An odd size sends both calls to one kernel. Two kernels may fuse different multiply-adds.
    x, y = case.inputs((9, 41), first, device)
    y = (y if dtype.is_signed else y.abs()).to(dtype)
    got = value_and_gradients(case, [x, y], reduction="none")
    assert_same_bits(got, value_and_gradients(case, [x, y.to(first)], reduction="none")[:2])


@cases()
@floats
@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtype(case, dtype, autocast, device):
    inputs = case.inputs(dtype=dtype, device=device)
    plain = case(*inputs, out_dtype=torch.promote_types(dtype, torch.float32))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = case(*inputs)
        want = case.expected(*inputs).dtype if case.in_torch else plain.dtype
    assert got.dtype == want
    torch.testing.assert_close(got, plain.to(want))
    if autocast:
        assert torch.equal(got, plain)


@cases("pointwise")
def test_zero_dimensional_input_does_not_widen_the_result(case, device):
    x, y = case.inputs((1,), device=device)
    assert case(x, y[0].double()).dtype == torch.float32


@cases()
def test_gradient_for_each_input_alone(case, device):
    inputs = case.inputs(device=device)
    _, *both = value_and_gradients(case, inputs, reduction="sum")
    for index, want in enumerate(both):
        alone = [leaves([x])[0] if i == index else x for i, x in enumerate(inputs)]
        (case(*alone, reduction="sum") * 1.75).backward()
        torch.testing.assert_close(alone[index].grad, want)


@cases()
@reductions
def test_repeatable_and_leaves_inputs_alone(case, reduction, device):
    inputs = case.inputs((2100, 1000) if device.type == "cuda" else (70, 100), device=device)
    before = [x.clone() for x in inputs]
    first = value_and_gradients(case, inputs, reduction=reduction)
    for _ in range(5):
        assert_same_bits(first, value_and_gradients(case, inputs, reduction=reduction))
    assert_same_bits(inputs, before)
    with torch.no_grad():
        assert_same_bits([case(*inputs, reduction=reduction)], first[:1])


@cases()
@reductions
def test_empty_batch(case, reduction, device):
    inputs = case.inputs((0, 5), device=device)
    got, want = (value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected))
    assert_same_bits(got, want)


@cases("rowwise", "strips")
@reductions
def test_rows_without_columns(case, reduction, device):
    inputs = case.inputs((6, 0), device=device)
    got, want = (value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected))
    torch.testing.assert_close(got, want)


@cases("pointwise", "rowwise")
@reductions
def test_zero_dimensional(case, reduction, device):
    assert_accurate(case, case.inputs((), torch.float64, device), reduction=reduction)
