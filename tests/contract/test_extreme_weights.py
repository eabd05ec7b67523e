"""Weights that cancel, and means over weights whose sum or its inverse is past float32's range."""

import pytest
import torch
from compare import error, value_and_gradients
from heads import CROSS_ENTROPY, both_ways, head, labels
from table import BY_NAME, channels_first

from gpuloss import functional as G

sizes = pytest.mark.parametrize("size", [2.0**122, 2.0**-110], ids=["huge", "tiny"])
guesses = pytest.mark.parametrize("guess", [False, True])


def assert_size_cancels(function, inputs, weight, size, guess=False):
    """The loss scale makes the tiny weights' inverse overflow."""
    scale = 2.0**30 if size < 1 else 1.0
    keywords = {"expect_grad": 1.75 * scale} if guess else {}
    got, want = (
        value_and_gradients(lambda *x, w=w: function(*x, w, **keywords) * scale, inputs)
        for w in (weight * size, weight)
    )
    assert all(error(a, b.double()) < 1e-6 for a, b in zip(got, want, strict=True))


@sizes
@guesses
@pytest.mark.parametrize("name", ["nll_weighted", "ce_weighted", "ce_both"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((9000, 5), list), ((300, 700), list), ((2, 64, 64, 7), channels_first)],
    ids=["narrow", "wide", "images"],
)
def test_class_weights(name, shape, layout, size, guess, device):
    case = BY_NAME[name]
    *inputs, weight = layout(case.inputs(shape, device=device))
    assert_size_cancels(case, inputs, weight, size, guess)


@sizes
@guesses
@pytest.mark.parametrize("name", ["l1_fixed_weight", "mse_fixed_weight"])
def test_weights_of_elements(name, size, guess, device):
    case = BY_NAME[name]
    *inputs, weight = case.inputs((300, 128), device=device)
    assert_size_cancels(case, inputs, weight * 16, size, guess)


def test_weights_of_both_signs(device):
    """Each product rounds to 4 or -4 in float32. An odd length takes the general kernel."""
    tiny = 2.0**-13
    x = torch.tensor([2 + tiny, 2, 0], device=device)
    weight = torch.tensor([2 - tiny, -2, 1], device=device)
    got = value_and_gradients(
        lambda x: G.l1_loss(x, torch.zeros_like(x), weight=weight, reduction="sum"), [x]
    )
    assert got[0].item() == -(tiny**2)


@pytest.mark.parametrize("name", ["ce_weighted", "mse_fixed_weight"])
def test_a_recorded_backward_pass(name, device):
    x, target, weight = BY_NAME[name].inputs((64, 5), device=device)
    got, want = (
        torch.autograd.grad(BY_NAME[name](x.requires_grad_(), target, w), x, create_graph=True)[0]
        for w in (weight * 2.0**122, weight)
    )
    assert error(got, want.double()) < 1e-6


@both_ways
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_weights_of_a_head(smoothing, device):
    def loss(*inputs):
        return CROSS_ENTROPY(*inputs[:4], weight=inputs[4], label_smoothing=smoothing)

    inputs = [*head((2000,), 8, 300, device=device), labels((2000,), 300, device)]
    assert_size_cancels(loss, inputs, torch.rand(300, device=device) + 0.5, 2.0**122)
