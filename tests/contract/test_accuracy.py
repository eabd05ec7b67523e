"""Values and gradients against float64, over dtypes and sizes."""

import functools

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    floats,
    leaves,
    reductions,
    value_and_gradients,
)
from table import BY_NAME, cases

import gpuloss

# Around a packet, a tile, a warp's and a block's tiles, and several chunks.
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


@cases("pointwise", only="sample")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_sizes_around_every_boundary(case, dtype, reduction, device):
    for size in WIDTHS[2:]:
        assert_accurate(case, case.inputs((size,), dtype, device), reduction=reduction)


@cases("rowwise")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_widths_around_every_boundary(case, dtype, device):
    # The cosine of two numbers is constant. A difference of long 1-norms leaves the float64 oracle
    # too few digits to judge float64 by.
    # With one class, a cross-entropy's gradient is only the z-loss's part of 1 + that part - 1.
    widths = WIDTHS[1:] if case.name == "cosine" or "z_loss" in case.options else WIDTHS
    if case.name == "triplet_p1" and dtype == torch.float64:
        widths = [width for width in WIDTHS if width <= 4100]
    for width in widths:
        rows = 8 if width > 1000 else 35
        assert_accurate(case, case.inputs((rows, width), dtype, device), reduction="none")


@floats
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_softmax_widths_around_every_boundary(dtype, reduction, device):
    case = BY_NAME["chi_square"]
    for width in WIDTHS:
        rows = 3 if width > 1000 else 35
        assert_accurate(case, case.inputs((rows, width), dtype, device), reduction=reduction)


@cases("pointwise", "rowwise", only="sample")
@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(300_007, 3), (70_001, 64), (30_000, 2052), (1200, 4100), (300, 16384), (270, 40000)]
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
    inputs = [x.to(dtypes[i > 0]) if x.is_floating_point() else x for i, x in enumerate(made)]
    _, *gradients = assert_accurate(case, inputs, reduction="none")
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs if x.is_floating_point()]


@cases(only="integers")
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
@pytest.mark.parametrize("first", [torch.float32, torch.float64], ids=str)
def test_integer_second_input(case, dtype, first, device):
    # An odd size, and long rows with a wide stride, send both calls to one kernel. Two may round
    # differently.
    is_rowwise_on_cuda = case.engine == "rowwise" and device.type == "cuda"
    x, y = case.inputs((71, 601) if is_rowwise_on_cuda else (9, 41), first, device)
    y = (y if dtype.is_signed else y.abs()).to(dtype)
    got = value_and_gradients(case, [x, y], reduction="none")
    floating = y.to(first) if case.engine == "pointwise" else y.to(first).t().contiguous().t()
    assert_same_bits(got, value_and_gradients(case, [x, floating], reduction="none")[:2])


@cases(only="own")
@floats
@pytest.mark.parametrize("autocast", [False, True])
def test_own_losses_return_at_least_float32(case, dtype, autocast, device):
    inputs = case.inputs(dtype=dtype, device=device)
    want = case(*inputs, out_dtype=torch.promote_types(dtype, torch.float32))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert_same_bits([case(*inputs)], [want])


@cases()
def test_gradient_for_each_input_alone(case, device):
    inputs = case.inputs(device=device)
    _, *both = value_and_gradients(case, inputs, reduction="sum")
    floating = [i for i, x in enumerate(inputs) if x.is_floating_point()]
    for index, want in zip(floating, both, strict=True):
        if index in case.constant:
            continue
        alone = [leaves([x])[0] if i == index else x for i, x in enumerate(inputs)]
        (case(*alone, reduction="sum") * 1.75).backward()
        torch.testing.assert_close(alone[index].grad, want)


@cases(only="sample")
@reductions
def test_repeatable_and_leaves_inputs_alone(case, reduction, device):
    inputs = case.inputs((2100, 1000) if device.type == "cuda" else (70, 100), device=device)
    before = [x.clone() for x in inputs]
    first = value_and_gradients(case, inputs, reduction=reduction)
    for _ in range(5):
        assert_same_bits(first, value_and_gradients(case, inputs, reduction=reduction))
    assert_same_bits(inputs, before)
    with torch.no_grad():
        bare = case(*inputs, reduction=reduction)
        assert_same_bits([case(*inputs, reduction=reduction)], [bare])
    # On a GPU, the kernel that also writes a row's gradient may add it up in another order.
    reordered = device.type == "cuda" and case.engine == "rowwise"
    assert error(bare, first[0].double()) <= (1e-6 if reordered else 0)


@cases()
@reductions
def test_empty_batch(case, reduction, device):
    inputs = case.inputs((0, 5), device=device)
    got, want = (value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected))
    assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["chi_square", "fast_ap", "cosine", "triplet", "triplet_p3_swap"])
@reductions
def test_rows_without_columns(name, reduction, device):
    case = BY_NAME[name]
    inputs = case.inputs((6, 0), device=device)
    got, want = (value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected))
    torch.testing.assert_close(got, want)


@cases("pointwise")
@reductions
def test_zero_dimensional(case, reduction, device):
    inputs = case.inputs((), torch.float64, device)
    got, want = (value_and_gradients(f, inputs, reduction=reduction) for f in (case, case.expected))
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-14)  # a lone weight's gradient is 0
