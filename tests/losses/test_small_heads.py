"""linear_cross_entropy on few logits, where a repeated call never enters Python's checks."""

import contextlib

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
from heads import CROSS_ENTROPY, head, labels
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gpuloss
from gpuloss._runtime.heads import dispatch

TOKENS, FEATURES, CLASSES = (46,), 7, 43

pytestmark = pytest.mark.usefixtures("_whole")


def inputs_on(device, dtype=torch.float64):
    return [*head(TOKENS, FEATURES, CLASSES, dtype, device), labels(TOKENS, CLASSES, device)]


@floats
@reductions
def test_a_repeated_call_reads_its_own_tensors(dtype, reduction, device, monkeypatch):
    for turn in range(4):
        weight = torch.rand(CLASSES, device=device).to(dtype) + 0.5
        options = {"weight": weight, "label_smoothing": 0.1, "reduction": reduction}
        assert_accurate(CROSS_ENTROPY, inputs_on(device, dtype), **options)
        takes_strips = device.type == "cuda" and dtype.itemsize == 2 and reduction == "none"
        if turn > 0 and not takes_strips:
            monkeypatch.setattr(dispatch, "check_head", None)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_any_part_may_be_frozen(trained, biased, device):
    for _ in range(2):
        input, weight, bias, target = inputs_on(device)
        parts = [input, weight, bias if biased else None]
        wanted = [parts[i].requires_grad_() for i in trained if parts[i] is not None]
        got, want = CROSS_ENTROPY(*parts, target), CROSS_ENTROPY.expected(*parts, target)
        torch.testing.assert_close(got, want)
        assert got.requires_grad == bool(wanted)
        if wanted:
            torch.testing.assert_close(*(torch.autograd.grad(x, wanted) for x in (got, want)))


@pytest.mark.parametrize("mode", ["native", "auto", "torch"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_only_a_kept_token_spoils_the_gradients(mode, bad, device):
    inputs = inputs_on(device, torch.float32)
    with gpuloss.backend(mode):
        want = value_and_gradients(CROSS_ENTROPY, inputs)
        inputs[0][inputs[3] < 0] = bad
        assert_same_bits(value_and_gradients(CROSS_ENTROPY, inputs), want)
        inputs[0][0, 3] = bad
        value, by_input, by_weight, by_bias = value_and_gradients(CROSS_ENTROPY, inputs)
    assert all(x.isnan().all() for x in (value, by_input[0], by_weight, by_bias))
    assert_same_bits([by_input[1:]], [want[1][1:]])


def test_second_derivatives_past_an_ignored_nan(device):
    *parts, target = inputs_on(device)
    parts[0][target < 0] = torch.nan
    assert torch.autograd.gradgradcheck(lambda *x: CROSS_ENTROPY(*x, target), leaves(parts))


def test_each_autocast_dtype_is_followed(device):
    inputs = inputs_on(device, torch.float32)
    for dtype in (torch.bfloat16, torch.float16, None) * 2:
        with torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext():
            got, want = CROSS_ENTROPY(*inputs), CROSS_ENTROPY.expected(*inputs)
        rounded = [x.to(dtype or x.dtype).double() for x in inputs[:3]]
        assert error(got, CROSS_ENTROPY.expected(*rounded, inputs[3])) < 1e-6
        assert got.dtype == want.dtype


def test_transforms_after_a_remembered_call(device):
    input, *rest = inputs_on(device)
    want = torch.func.grad(CROSS_ENTROPY.expected)(input, *rest)
    rest[0].requires_grad_()
    for x in (input, input.detach().requires_grad_()):
        CROSS_ENTROPY(x, *rest)
    assert error(torch.func.grad(CROSS_ENTROPY)(input, *rest), want) < 1e-12
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(CROSS_ENTROPY(forward_ad.make_dual(input, want), *rest))[1]
    torch.testing.assert_close(slope, want.square().sum())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant, device):
    inputs = leaves(inputs_on(device))
    checkpoint(CROSS_ENTROPY, *inputs, use_reentrant=reentrant).mul(1.75).backward()
    assert_same_bits([x.grad for x in inputs[:3]], value_and_gradients(CROSS_ENTROPY, inputs)[1:])


def test_checkpoint_whose_backward_alone_is_watched(device):
    inputs = leaves(inputs_on(device))
    want = value_and_gradients(CROSS_ENTROPY, inputs)[1:]
    loss = checkpoint(CROSS_ENTROPY, *inputs, use_reentrant=False) * 1.75
    with FlopCounterMode(display=False):
        loss.backward()
    torch.testing.assert_close([x.grad for x in inputs[:3]], want)


def test_a_softcap_does_not_hide_an_infinite_input(device):
    inputs = inputs_on(device)
    inputs[0][0, 3] = torch.inf
    _, _, by_weight, _ = value_and_gradients(CROSS_ENTROPY, inputs, softcap=30.0)
    assert by_weight[:, 3].isnan().all()


def test_a_probe_may_step_before_backward(device):
    input, weight, bias, target = inputs_on(device)
    want = value_and_gradients(CROSS_ENTROPY, [input, weight, bias, target])[2]
    loss = CROSS_ENTROPY(input, weight.requires_grad_(), bias, target) * 1.75
    weight.detach().zero_()
    assert_same_bits(torch.autograd.grad(loss, weight), [want])


def test_an_input_from_inference_mode(device):
    input, weight, bias, target = inputs_on(device)
    with torch.inference_mode():
        frozen = input.clone()
    weight.requires_grad_()
    got, want = (CROSS_ENTROPY(x, weight, bias, target) for x in (frozen, input))
    assert_same_bits(*(torch.autograd.grad(x, weight) for x in (got, want)))


def test_a_changed_input_is_noticed(device):
    inputs = inputs_on(device)
    loss = CROSS_ENTROPY(inputs[0], *leaves(inputs[1:]))
    inputs[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_autograd(device):
    inputs = leaves(inputs_on(device))
    loss = CROSS_ENTROPY(*inputs) * 1.75
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    want = value_and_gradients(CROSS_ENTROPY, inputs)[1:]
    torch.testing.assert_close([x.grad for x in inputs[:3]], want)
