"""Heads with nothing overridden: the default mode, and the size at which strips take over."""

import pytest
import torch
from compare import assert_accurate, assert_same_bits, floats, leaves, value_and_gradients
from heads import CROSS_ENTROPY, head, labels

import gpuloss
from gpuloss._runtime.heads import dispatch


def inputs_of(tokens, device):
    return [*head((tokens,), dtype=torch.float64, device=device), labels((tokens,), device=device)]


def ran_in_strips(inputs):
    """Whole logits have a node between the loss and the input."""
    own = leaves(inputs)
    return getattr(CROSS_ENTROPY(*own).grad_fn.next_functions[0][0], "variable", None) is own[0]


def test_auto_takes_strips_once_logits_are_many(device, monkeypatch):
    monkeypatch.setattr(dispatch, f"_MOST_WHOLE_{device.type.upper()}_LOGITS", 10 * 53)
    for tokens, in_strips in ((10, False), (11, True)):
        inputs = inputs_of(tokens, device)
        with gpuloss.backend("auto"):
            assert ran_in_strips(inputs) == in_strips
            want = assert_accurate(CROSS_ENTROPY, inputs)
            inputs[0][inputs[3] < 0] = torch.inf
            assert_same_bits(value_and_gradients(CROSS_ENTROPY, inputs), want)


@pytest.mark.cuda
@floats
@pytest.mark.parametrize("in_strips", [False, True])
def test_both_sides_of_the_real_limit(in_strips, dtype):
    tokens = (512 if dtype.itemsize == 2 else 2048) + in_strips
    inputs = [*head((tokens,), 16, 2**15, dtype, "cuda"), labels((tokens,), 2**15, "cuda")]
    with gpuloss.backend("auto"):
        assert ran_in_strips(inputs) == in_strips
        assert_accurate(CROSS_ENTROPY, inputs, divisor=4)
