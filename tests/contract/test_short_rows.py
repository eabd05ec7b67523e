"""Rows that move in sheets: every size of team, and every way to cut an operand into lines."""

import pytest
import torch
from compare import TrainingOnly, assert_accurate
from layouts import LAYOUTS, channels_at
from table import BY_NAME, cases
from two_passes import in_two_passes

pytestmark = pytest.mark.cuda
single_and_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
KINDS = ["ce", "ce_both", "ce_soft", "nll", "multi_margin", "cosine", "triplet", "js"]
kinds = pytest.mark.parametrize("case", [BY_NAME[name] for name in KINDS], ids=KINDS)


@cases("rowwise")
@single_and_half
def test_every_size_of_team(case, dtype):
    for width in [2, 5, 16, 19, 33, 67, 129, 257, 513, 1023]:
        inputs = case.inputs((300_000 // width + 1, width), dtype, "cuda")
        assert_accurate(case, inputs, reduction="none")


@cases("rowwise")
@single_and_half
def test_rows_of_whole_packets(case, dtype):
    for width in [4, 12, 36, 100, 128, 252]:
        inputs = case.inputs((300_000 // width + 1, width), dtype, "cuda")
        assert_accurate(case, inputs, reduction="none")


@kinds
@single_and_half
@pytest.mark.parametrize("width", [64, 128, 256, 301, 512, 515])
def test_many_rows_around_the_widest_sheet(case, dtype, width):
    """Past it, so many rows share a warp."""
    mask = torch.rand(80_001, device="cuda") < 0.8
    made = case.inputs((889, width), dtype, "cuda")
    inputs = [x.repeat(90, *[1] * (x.dim() - 1))[: len(mask)] if len(x) == 889 else x for x in made]
    assert_accurate(case, inputs, reduction="none", mask=mask)


@kinds
@single_and_half
@pytest.mark.parametrize("width", [2, 3, 4, 8, 13, 24, 32, 40])
def test_a_block_takes_sheet_after_sheet(case, dtype, width):
    """Only so many rows give a team several of each sheet."""
    made = case.inputs((4099, width), dtype, "cuda")
    copies = min(1024, 12_000 // width)
    inputs = [x.repeat(copies, *[1] * (x.dim() - 1)) if len(x) == 4099 else x for x in made]
    mask = torch.rand(len(inputs[0]), device="cuda") < 0.8
    assert_accurate(case, inputs, reduction="none", mask=mask)


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("first", LAYOUTS)
def test_layouts(case, dtype, first):
    for second in {first, "contiguous", "transposed", "offset"}:
        for shape in [(35_003, 7), (1536, 48)]:
            x, *rest = case.inputs(shape, dtype, "cuda")
            inputs = [LAYOUTS[first](x), *map(LAYOUTS[second], rest)]
            assert_accurate(case, inputs)
            assert_accurate(case, inputs, in_two_passes(case), reduction="none")


@cases("rowwise", without="matrix")
@single_and_half
def test_classes_between_the_other_axes(case, dtype):
    for shape in [(3, 1024, 19), (3, 1021, 21), (5, 70, 150), (40, 9, 12)]:
        inputs = case.inputs(shape, dtype, "cuda")
        assert_accurate(case, [channels_at(1, x) if x.dim() == 3 else x for x in inputs])


@pytest.mark.parametrize("name", ["chi_square", "js", "js_skewed", "hellinger", "total_variation"])
@pytest.mark.parametrize("trained", [0, 1])
@single_and_half
def test_one_side_of_a_divergence(name, trained, dtype):
    case = TrainingOnly(BY_NAME[name], trained)
    for shape in [(9001, 2), (9001, 19), (700, 301)]:
        mask = torch.rand(shape[0], device="cuda") < 0.8
        assert_accurate(case, case.inputs(shape, dtype, "cuda"), mask=mask)
