"""The forward and the backward pass apart, as C programs call them."""

import pytest
import torch
from compare import assert_accurate, floats, leaves, reductions
from table import cases, channels_first
from two_passes import in_two_passes


@cases()
@floats
@reductions
def test_accuracy(case, dtype, reduction, device):
    large = device.type == "cuda" and case.engine != "strips"
    for shape in [(9, 52), (3, 2051)] if large else [(9, 20)]:
        inputs = case.inputs(shape, dtype, device)
        mask = (torch.arange(shape[0], device=device) % 4 != 2).expand(case.term_shape(shape)[::-1])
        assert_accurate(case, inputs, in_two_passes(case), reduction=reduction, mask=mask.t())


@cases(only="images")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_images(case, channels_last, dtype, device):
    shape = (3, 81, 64 - channels_last, 19) if device.type == "cuda" else (2, 4, 6, 19)
    inputs = case.inputs(shape, dtype, device)
    inputs = inputs if channels_last else channels_first(inputs)
    assert_accurate(case, inputs, in_two_passes(case), reduction="none")
    assert_accurate(case, inputs, in_two_passes(case), reduction="sum")


@cases()
def test_these_do_take_two_passes(case):
    assert "ReadsInputsAgain" in in_two_passes(case)(*leaves(case.inputs())).grad_fn.name()
