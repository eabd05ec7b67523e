"""What cross-entropy adds to torch's, and the logits of language models."""

import functools
import math

import pytest
import torch
from compare import (
    assert_accurate,
    assert_same_bits,
    error,
    modes,
    powers_of_two_for,
    upstream_for,
    value_and_gradients,
)
from table import BY_NAME, CASES
from torch.utils.checkpoint import checkpoint

import gpuloss
from gpuloss import functional as G

ALL = [case for case in CASES if case.function is G.cross_entropy]
every_kind = pytest.mark.parametrize("case", ALL, ids=lambda case: case.name)
CE = BY_NAME["ce"]
CHANGED = "modified by an inplace operation"
widths = pytest.mark.parametrize("width", [1000, 50257, 131072])
guesses = pytest.mark.parametrize("guess", [None, 1.75])


def with_options(case, **options):
    return type(case)(**{**vars(case), "options": options, "oracle": BY_NAME["ce_scaled"].oracle})


@widths
@guesses
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_leading_tiles_of_minus_infinity(width, guess, dtype, device):
    logits, target = CE.inputs((4, width), dtype, device)
    logits[:, :-40], target[target >= 0] = -math.inf, width - 7
    for case in (CE, with_options(CE, z_loss=0.1, logit_scale=2.0), BY_NAME["ce_capped"]):
        assert_accurate(case, [logits, target], functools.partial(case, expect_grad=guess))


@widths
@guesses
@modes
@pytest.mark.parametrize("scale", [1.0, 0.003])
def test_logits_near_three_billion(width, guess, mode, scale, device):
    steps, target = (
        torch.randint(-2, 3, (4, width), device=device) * 256.0,
        CE.inputs((4, width))[1],
    )
    options = {"logit_scale": scale, "label_smoothing": 0.1}
    with gpuloss.backend(mode):
        got = value_and_gradients(
            G.cross_entropy, [steps + 3e9, target.to(device)], expect_grad=guess, **options
        )
    want = value_and_gradients(
        with_options(CE, **options).expected, [steps.double(), target.to(device)]
    )
    bound = 1e-6 if mode == "native" else 1e-4  # torch's own float32 sums are coarser
    assert all(error(a, b) < bound for a, b in zip(got, want, strict=True))


@widths
@guesses
def test_a_confident_model_in_bfloat16(width, guess, device):
    logits, target = torch.randn(6, width, device=device), torch.arange(6, device=device)
    logits.diagonal().copy_(logits.logsumexp(1) + math.log(999))
    inputs = [logits.bfloat16(), target]
    upstream = upstream_for if guess else powers_of_two_for
    got = value_and_gradients(CE, inputs, upstream, expect_grad=guess)
    want = value_and_gradients(CE.expected, [inputs[0].double(), target], upstream)
    assert want[0].item() == pytest.approx(1e-3, rel=0.1)
    torch.testing.assert_close([x.double() for x in got], want, rtol=2**-7.5, atol=0)


@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_inplace(case, dtype, reduction, device):
    views = [
        lambda x: x,
        lambda x: x[..., 1:],
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    ]
    for shape in [(37, 53), (9, 4101), (4, 8, 12, 20), (8200, 20)]:
        for view in views:
            whole = case.inputs(shape, dtype, device)[0]
            before, logits = whole.clone(), view(whole)
            inputs = [logits, *case.inputs(logits.shape, dtype, device)[1:]]
            want = value_and_gradients(case, inputs, reduction=reduction)
            got = value_and_gradients(case, inputs, reduction=reduction, inplace=True)
            torch.testing.assert_close(got, want)
            assert got[1].data_ptr() == logits.data_ptr()
            assert logits.shape == shape or torch.equal(whole[..., 0], before[..., 0])


def test_inplace_leaves_the_logits_until_backward(device):
    logits, target = CE.inputs(device=device)
    before = logits.clone()
    G.cross_entropy(logits, target, inplace=True)
    value = gpuloss.CrossEntropyLoss(inplace=True)(logits.requires_grad_(), target)
    assert torch.equal(logits, before)
    value.backward(retain_graph=True)
    assert torch.equal(logits, logits.grad)
    with pytest.raises(RuntimeError, match=CHANGED):
        value.backward()


@pytest.mark.parametrize(
    "needs_them",
    [
        lambda x: (x.tanh(), 0),
        lambda x: (x.tanh().view(-1, 12), 0),
        lambda x: (y := x * 2, y.square().sum()),
        lambda x: (y := x * 2, G.token_stats(y, y.argmax(1)).entropy.sum()),
    ],
)
def test_inplace_raises_if_something_else_needs_the_logits(needs_them, device):
    x, target = CE.inputs(device=device)
    logits, other = needs_them(x.requires_grad_())
    with pytest.raises(RuntimeError, match=CHANGED):
        (other + G.cross_entropy(logits, target, inplace=True)).backward()


def test_inplace_trains_a_linear_layer(device):
    x, target = CE.inputs(device=device)
    layer = torch.nn.Linear(12, 12, device=device)
    results = []
    for inplace in (True, False):
        logits = layer(x[None])
        value = G.cross_entropy(logits.view(7, 12), target, inplace=inplace)
        results.append(torch.autograd.grad(value, [layer.weight, logits]))
        assert (results[-1][1].data_ptr() == logits.data_ptr()) == inplace
    assert_same_bits(*results)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_inplace_spares_logits_that_a_compiled_model_kept(backend, device):
    torch._dynamo.reset()
    x, target = CE.inputs(device=device)
    weight = torch.randn(12, 12, device=device, requires_grad=True)

    @torch.compile(backend=backend)
    def model():
        logits = x[None] @ weight
        return logits, logits.logsumexp(-1).square().mean()

    def gradient(inplace):
        logits, penalty = model()
        value = penalty + G.cross_entropy(logits.view(7, 12), target, inplace=inplace)
        return torch.autograd.grad(value, weight)

    try:
        got = gradient(True)
    except RuntimeError as raised:  # as safe, where autograd can see what the model kept
        got = CHANGED in str(raised)
    if got is not True:
        assert_same_bits(got, gradient(False))


@pytest.mark.parametrize(
    "call",
    [
        lambda loss, x, y: loss(x[:1].expand(7, 12), y),
        lambda loss, x, y: loss(x.flatten()[:18].unfold(0, 12, 1), y),
        lambda loss, x, y: loss(x[1:], x.detach()[:-1]),
        lambda loss, x, y: checkpoint(lambda z: loss(z.tanh(), y), x, use_reentrant=False),
        lambda loss, x, y: torch.compile(loss, backend="aot_eager", fullgraph=True)(x, y),
    ],
    ids=["expanded", "overlapping", "holds the target", "checkpointed", "compiled"],
)
def test_inplace_holds_back_where_it_is_unsafe(call, device):
    torch._dynamo.reset()
    inputs = CE.inputs(device=device)
    before = inputs[0].clone()
    got, want = (
        value_and_gradients(
            functools.partial(call, functools.partial(G.cross_entropy, inplace=flag)),
            inputs,
            powers_of_two_for,
        )
        for flag in (True, False)
    )
    assert_same_bits([*got, inputs[0]], [*want, before])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no TorchScript")
@pytest.mark.parametrize("option", ["softcap", "logit_scale", "z_loss"])
def test_scripting_does_not_drop_an_option(option):
    with pytest.raises(RuntimeError, match=f"with {option} set"):
        torch.jit.script(gpuloss.CrossEntropyLoss(**{option: 2.0}))


@modes
@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        ({"softcap": 0}, ValueError, "softcap must be positive.*but is 0.0"),
        ({"softcap": math.inf}, ValueError, "softcap must be positive"),
        ({"logit_scale": -1}, ValueError, "logit_scale must be positive"),
        ({"logit_scale": torch.ones(1, requires_grad=True)}, TypeError, "must be a number"),
        ({"z_loss": math.nan}, ValueError, "z_loss must be finite and not negative"),
        ({"inplace": True, "expect_grad": 1}, ValueError, "cannot go with expect_grad"),
    ],
)
def test_bad_options(mode, options, exception, message):
    with gpuloss.backend(mode), pytest.raises(exception, match=message):
        CE(*CE.inputs(), **options)


def test_inplace_refuses_a_parameter():
    logits, target = CE.inputs()
    parameter = torch.nn.Parameter(logits)
    for same in (parameter, parameter.view(7, 12)):
        with pytest.raises(ValueError, match="input, which is a Parameter"):
            G.cross_entropy(same, target, inplace=True)
