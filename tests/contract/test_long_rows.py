"""Rows that start anywhere in a packet, that blocks share, or that are read more than once."""

import functools
import os

import pytest
import torch
from compare import TrainingOnly, assert_accurate, assert_same_bits, value_and_gradients
from layouts import LAYOUTS
from table import BY_NAME, R, cases

single_and_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
KINDS = ["ce", "ce_both", "ce_soft", "multi_margin", "cosine", "triplet", "js", "distillation"]
kinds = pytest.mark.parametrize("case", [BY_NAME[name] for name in KINDS], ids=KINDS)


def sliced(x, before, after):
    """The same values inside a larger tensor, which is NaN around them along every axis."""
    if not x.is_floating_point():
        return x
    margins = [1] * (x.dim() - 1)
    shape = [*(size + 1 for size in x.shape[:-1]), before + x.shape[-1] + after]
    inside = [
        slice(start, start + size) for start, size in zip([*margins, before], x.shape, strict=True)
    ]
    return torch.full(shape, torch.nan, dtype=x.dtype, device=x.device)[tuple(inside)].copy_(x)


def assert_accurate_in_one_pass_and_two(case, inputs, **keywords):
    assert_accurate(case, inputs, reduction="none", **keywords)
    assert_accurate(case, inputs, functools.partial(case, expect_grad=1.75), **keywords)


@kinds
@single_and_half
@pytest.mark.parametrize("width", [64, 67, 1024, 1029, 8203])
def test_slices_in_every_phase(case, dtype, width, device):
    made = case.inputs((9, width), dtype, device)
    for before, after in [(0, 0), (0, -width % 8), (1, 0), (2, 3), (7, 2)]:
        for others in [lambda x: x, functools.partial(sliced, before=before, after=after)]:
            inputs = [sliced(made[0], before, after), *map(others, made[1:])]
            assert_accurate_in_one_pass_and_two(case, inputs)


@cases("rowwise", without="matrix")
@single_and_half
def test_sequences_without_their_last_token(case, dtype, device):
    inputs = [x[:, :-1] if x.dim() > 1 else x for x in case.inputs((3, 6, 1027), dtype, device)]
    mask = torch.tensor([[True], [False], [True]], device=device)
    assert_accurate_in_one_pass_and_two(case, inputs)
    assert_accurate_in_one_pass_and_two(case, inputs, mask=mask)


@pytest.mark.cuda
@kinds
@single_and_half
@pytest.mark.parametrize("shape", [(160_001, 100), (80_003, 301), (40_001, 768)], ids=str)
def test_so_many_rows_that_a_warp_takes_several(case, dtype, shape):
    mask = torch.rand(shape[0], device="cuda") < 0.8
    assert_accurate(case, case.inputs(shape, dtype, "cuda"), reduction="none", mask=mask)


@pytest.mark.parametrize("name", ["ce", "multi_margin"])
@single_and_half
def test_a_class_in_every_column(name, dtype, device):
    case = BY_NAME[name]
    for width in (67, 1031):
        inputs = [case.inputs((width, width), dtype, device)[0], torch.arange(width, device=device)]
        assert_accurate(case, inputs, reduction="none")


@kinds
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("first", LAYOUTS)
def test_layouts(case, dtype, first):
    for second, width in [("contiguous", 1100), ("offset", 2048), ("every_other", 9001)]:
        x, *rest = case.inputs((11, width), dtype, "cuda")
        assert_accurate(case, [LAYOUTS[first](x), *map(LAYOUTS[second], rest)])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["chi_square", "js", "js_skewed", "hellinger", "total_variation"])
@pytest.mark.parametrize("trained", [0, 1])
@single_and_half
def test_one_side_of_a_divergence(name, trained, dtype):
    """Its sums leave notes, except in the longest rows of halves."""
    case = TrainingOnly(BY_NAME[name], trained)
    for shape in [(700, 512), (300, 4099), (40, 50_257), (3, 262_144)]:
        p, q = case.inputs(shape, dtype, "cuda")
        mask = torch.arange(shape[0], device="cuda") % 5 != 1
        assert_accurate(case, [p, q], mask=mask)
        assert_accurate(case, [p[:, 1:], q[:, :-1].float()], mask=mask)


@cases("rowwise")
@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_few_very_long_rows(case, dtype):
    if case.name == "multilabel_margin":
        pytest.skip("one warp takes each of its rows")
    if case.name == "triplet_p1" and dtype == torch.float64:
        pytest.skip("a difference of long 1-norms leaves the oracle too few digits")
    for shape in [(3, 262_144), (4, 150_001)]:
        assert_accurate_in_one_pass_and_two(case, case.inputs(shape, dtype, "cuda"))


@kinds
@pytest.mark.cuda
@single_and_half
@pytest.mark.parametrize("shape", [(1, 5_000_003), (150, 131_072), (700, 50_257)], ids=str)
def test_blocks_share_row_after_row(case, dtype, shape):
    inputs = case.inputs(shape, dtype, "cuda")
    mask = torch.rand(shape[0], device="cuda") < 0.7
    mask[0] = True
    assert_accurate_in_one_pass_and_two(case, inputs, mask=mask)
    first, *repeats = (value_and_gradients(case, inputs, expect_grad=1.75) for _ in range(4))
    for repeat in repeats:
        assert_same_bits(first, repeat)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["ce", "js"])
@pytest.mark.parametrize("blocks", range(2, 18))
def test_clusters_of_every_size(name, blocks):
    """A block holds 72 KiB of a row on an H100, and each cluster takes several rows in turn."""
    case = BY_NAME[name]
    shape = (1400 // blocks, blocks * 18432 // len(case.full) - 9)
    inputs = [torch.randn(shape, device="cuda") for _ in case.full]
    inputs += [torch.randint(shape[1], shape[:1], device="cuda")] * (name == "ce")
    mask = torch.rand(shape[0], device="cuda") < 0.9
    assert_accurate_in_one_pass_and_two(case, inputs, mask=mask)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["chi_square", "js_skewed", "total_variation", "hellinger"])
@single_and_half
def test_a_divergence_past_the_largest_cluster(name, dtype):
    case, mask = BY_NAME[name], torch.tensor([True, False, True], device="cuda")
    assert_accurate_in_one_pass_and_two(case, case.inputs((3, 600_001), dtype, "cuda"), mask=mask)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["ce", "js"])
@pytest.mark.parametrize("shape", [(200, 131_072), (20, 600_000)], ids=["cluster", "parts"])
def test_shared_rows_on_several_streams_and_in_graphs(name, shape):
    case, streams = BY_NAME[name], [torch.cuda.Stream() for _ in range(4)]
    inputs, step = (
        case.inputs(shape, device="cuda"),
        functools.partial(case, expect_grad=1.75),
    )
    want, graph, results = value_and_gradients(step, inputs), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        captured = value_and_gradients(step, inputs)
    torch.cuda.synchronize()
    for stream in streams * 2:
        graph.replay()
        with torch.cuda.stream(stream):
            results.append(value_and_gradients(step, inputs))
    torch.cuda.synchronize()
    for got in [captured, *results]:
        assert_same_bits(got, want)


@pytest.mark.cuda
@cases(R)
def test_a_step_reads_its_rows_once(case):
    """Also where a loss hands the call to a special formula."""
    if case.name.startswith(("nll", "multilabel_margin")):
        pytest.skip("these have no sums to keep a row for")
    if torch.cuda.get_device_capability() < (8, 0) or os.environ.get("GPULOSS_IMITATE") == "7.5":
        pytest.skip("Turing holds only short rows")
    first, *rest = case.inputs((64, 2048), torch.float32, "cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        case(first.requires_grad_(), *rest)
        torch.cuda.synchronize()
    kernels = {event.name.split("<")[0].removeprefix("void ") for event in profile.events()}
    assert "rowwise_backward" not in kernels
