"""expect_grad: forward writes the gradients for a guess, and any guess gives the right ones."""

import functools

import pytest
import torch
from compare import assert_accurate, assert_same_bits, error, leaves, value_and_gradients
from table import BY_NAME, cases, channels_first
from torch.utils.checkpoint import checkpoint
from two_passes import in_two_passes

import gpuloss
from gpuloss import functional as G

RIGHT, WRONG = 1.75, 3.0  # `upstream_for` gives a reduced loss the first
engines = cases("pointwise", "rowwise")
samples = cases("pointwise", "rowwise", only="sample")


def guessing(case, guess):
    return functools.partial(case, expect_grad=guess)


def calls(case, dtype, device):
    for shape in [(37, 52), (9, 2051), (5, 7)]:
        inputs = case.inputs(shape, dtype, device)
        mask = (torch.rand(case.term_shape(shape)) < 0.8).to(device)
        for keywords in [{}, {"reduction": "sum"}, {"mask": mask}, {"mask": mask, "divisor": 11}]:
            yield inputs, keywords


@engines
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("guess", [RIGHT, WRONG])
def test_right_and_wrong_guesses(case, dtype, guess, device):
    if dtype == torch.bfloat16 and guess == WRONG:
        guess = 4 * RIGHT  # the next test has a factor that bfloat16 must round
    for inputs, keywords in calls(case, dtype, device):
        assert_accurate(case, inputs, guessing(case, guess), **keywords)


@engines
def test_a_wrong_guess_costs_bfloat16_one_more_rounding(case, device):
    for inputs, keywords in calls(case, torch.bfloat16, device):
        loss = case(*(inputs := leaves(inputs)), expect_grad=RIGHT, **keywords)
        # A gradient that is summed waits in float32.
        trained = [x for x in inputs if x.requires_grad and x.shape == inputs[0].shape]
        rights, wrongs = (
            torch.autograd.grad(loss * factor, trained, retain_graph=True, materialize_grads=True)
            for factor in (RIGHT, 3 * RIGHT)
        )
        assert_same_bits(wrongs, [3 * gradient for gradient in rights])


@engines
def test_gradient_of_the_first_input_alone(case, device):
    """A weighted mean then takes one pass too, after a count of its weights."""
    x, *rest = case.inputs((40, 64), device=device)
    mask = (torch.rand(case.term_shape((40, 64))) < 0.8).to(device)
    x.requires_grad_()
    got, want = (
        torch.autograd.grad(case(x, *rest, mask=mask, expect_grad=guess), x)[0]
        for guess in (1, None)
    )
    assert error(got, want.double()) < 1e-6


@engines
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_right_guess_is_rounded_once(case, dtype, device):
    """So it gives the bits of a backward pass that knows the upstream gradient."""
    x, *rest = case.inputs((30, 64), dtype, device)
    third = 1 / 3  # which the upstream gradient's dtype rounds
    x.requires_grad_()
    want = torch.autograd.grad(in_two_passes(case)(x, *rest) * third, x)[0]
    for guess in [third, torch.tensor(third, device=device), torch.tensor(third).double()]:
        got = torch.autograd.grad(case(x, *rest, expect_grad=guess) * third, x)[0]
        # A GPU's two kernels may sum a row in different orders.
        assert torch.equal(got, want) if x.is_cpu else error(got, want.double()) < 2**-10


@samples
@pytest.mark.parametrize("guess", [0, -0.0, torch.nan, torch.inf, 1e300, torch.tensor(2)])
def test_odd_guesses(case, guess, device):
    assert_accurate(case, case.inputs((30, 64), device=device), guessing(case, guess))


@samples
def test_unreduced_loss_and_no_grad(case, device):
    assert_accurate(case, case.inputs(device=device), guessing(case, 1), reduction="none")


@samples
def test_a_guess_that_changes_after_forward(case, device):
    inputs = leaves(case.inputs((30, 64), device=device))
    guess = torch.ones((), device=device)
    value = case(*inputs, expect_grad=guess)
    guess.fill_(4)
    got, want = (torch.autograd.grad(4 * v, inputs[0]) for v in (value, case(*inputs)))
    torch.testing.assert_close(got, want)


@samples
@pytest.mark.parametrize("upstreams", [(1, 1, 1), (1, 2, 1), (2, 1, 2)], ids=str)
def test_backward_again(case, upstreams, device):
    inputs = leaves(case.inputs((30, 64), device=device))
    (unit,) = torch.autograd.grad(case(*inputs), inputs[0])
    value = case(*inputs, expect_grad=1)
    for upstream in upstreams:
        (got,) = torch.autograd.grad(value * upstream, inputs[0], retain_graph=True)
        torch.testing.assert_close(got, unit * upstream)
        got.fill_(torch.nan)  # it is the caller's now
    for _ in range(2):
        value.backward(retain_graph=True)
    torch.testing.assert_close(inputs[0].grad, 2 * unit)


@pytest.mark.parametrize("guess", ["one", "scale"])
def test_float16_under_grad_scaler(guess, device):
    """Unscaled, these gradients would be lost below float16's smallest number."""
    logits, target = BY_NAME["ce"].inputs((50, 4000), torch.float16, device)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**15)
    expected = 1.0 if guess == "one" else scaler.scale(torch.ones((), device=device))

    def gradient(expect_grad):
        x = logits.detach().requires_grad_()
        with torch.autocast(device.type, torch.float16):
            value = G.cross_entropy(x, target, divisor=50_000, expect_grad=expect_grad)
        scaler.scale(value).backward()
        return x.grad

    got = gradient(expected)
    torch.testing.assert_close(got, gradient(None), rtol=1e-3, atol=1e-7)
    assert got[target != -100].ne(0).all()


@cases("pointwise", only="broadcasts")
def test_broadcast_inputs(case, device):
    inputs = [case.inputs(shape, device=device)[i] for i, shape in enumerate([(6, 520), (520,)])]
    for guess in (RIGHT, WRONG):
        assert_accurate(case, inputs, guessing(case, guess))


@cases(only="images")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("guess", [RIGHT, WRONG])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_images(case, channels_last, guess, dtype, device):
    shape = (3, 81, 64 - channels_last, 19) if device.type == "cuda" else (2, 4, 6, 19)
    inputs = case.inputs(shape, dtype, device)
    if not channels_last:
        inputs = channels_first(inputs)
    mask = torch.rand(shape[:-1], device=device) < 0.8
    assert_accurate(case, inputs, guessing(case, guess))
    assert_accurate(case, inputs, guessing(case, guess), mask=mask)


@samples
def test_empty_and_fully_masked(case, device):
    empty = case.inputs((0, 8), device=device)
    nothing = {"mask": torch.zeros((), device=device)}
    for inputs, keywords in [(empty, {}), (case.inputs(device=device), nothing)]:
        got, want = (
            value_and_gradients(f, inputs, **keywords) for f in (guessing(case, RIGHT), case)
        )
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("name", ["js", "cosine", "triplet"])
def test_rows_without_columns(name, device):
    case = BY_NAME[name]
    inputs = case.inputs((6, 0), device=device)
    torch.testing.assert_close(
        *(value_and_gradients(f, inputs) for f in (guessing(case, RIGHT), case))
    )


@samples
def test_where_the_guess_is_ignored(case, device):
    inputs = case.inputs(device=device)
    want, guessed = value_and_gradients(case, inputs), guessing(case, RIGHT)
    torch._dynamo.reset()
    compiled = torch.compile(case.function, fullgraph=True, backend="aot_eager")
    for function in [
        lambda *x: checkpoint(guessed, *x, use_reentrant=False),
        lambda *x: case.call(compiled, x, expect_grad=RIGHT),
    ]:
        torch.testing.assert_close(value_and_gradients(function, inputs), want)
    with gpuloss.backend("torch"):
        torch.testing.assert_close(value_and_gradients(guessed, inputs), want)
    torch.testing.assert_close(torch.func.grad(guessed)(*inputs) * RIGHT, want[1])


@samples
def test_double_backward_and_compiled_autograd(case, device):
    inputs = leaves(case.inputs(dtype=torch.float64, device=device))

    def penalty_gradient(guess):
        value = case(*inputs, expect_grad=guess)
        (first,) = torch.autograd.grad(value, inputs[0], create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), inputs[0])[0]

    want = penalty_gradient(None)
    torch.testing.assert_close(penalty_gradient(1), want)
    torch._dynamo.reset()
    for upstream in (1, 2, 1):
        inputs[0].grad, value = None, case(*inputs, expect_grad=1) * upstream
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            value.backward()
        torch.testing.assert_close(inputs[0].grad, want[0] * upstream)


@engines
def test_classes_pass_the_guess_on(case):
    inputs, options = case.arguments(case.inputs())
    options.pop("weight", None)
    keywords = case.per_step(options)
    with pytest.raises(ValueError, match=r"expect_grad must be 0-d.*\[2\]"):
        case.module(**options)(*inputs, expect_grad=torch.ones(2), **keywords)


@pytest.mark.parametrize(
    ("guess", "exception", "message"),
    [
        ("1", TypeError, "expect_grad must be a number or a 0-d Tensor, not str"),
        (torch.tensor(1j), TypeError, "expect_grad cannot have dtype torch.complex64"),
        (torch.ones((), device="meta"), RuntimeError, "expect_grad is on meta"),
    ],
)
def test_bad_guesses(guess, exception, message):
    with pytest.raises(exception, match=message):
        G.mse_loss(torch.ones(3), torch.ones(3), expect_grad=guess)
