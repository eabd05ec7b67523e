"""A repeated call skips the checks in Python, but never where they would say something else."""

import contextlib
import inspect
import math
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, ran_in_the_core
from table import cases

import gpuloss
from gpuloss import functional as G
from gpuloss._runtime import checks, shortcuts
from gpuloss._runtime.dispatch import run
from gpuloss._runtime.loss import MEAN
from gpuloss._runtime.public import public
from gpuloss.losses.regression import MSE


@cases()
def test_a_repeated_call_reads_its_own_tensors(case, device):
    for _ in range(3):
        mask = torch.rand(case.term_shape(), device=device) < 0.8
        divisor = torch.rand((), device=device) + 1
        assert_accurate(case, case.inputs(device=device), mask=mask, divisor=divisor, floor=1e-5)


@contextlib.contextmanager
def without_checks():
    with mock.patch.object(checks, "reduction", side_effect=AssertionError("the checks ran")):
        yield


def remembered(function, *arguments, **keywords):
    """The second call of a kind is the one that finds its shortcut."""
    function(*arguments, **keywords)
    return function(*arguments, **keywords)


@cases()
def test_a_repeated_call_skips_the_checks(case):
    inputs = case.inputs()
    want = remembered(case, *inputs, divisor=3)
    with without_checks():
        assert case(*inputs, divisor=3) == want


X, Y, CLASSES = torch.randn(4, 5), torch.randn(4, 5), torch.arange(4)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: G.mse_loss(X, Y, divisor=n),
        lambda n: G.mse_loss(X, Y, divisor=round(n * 100)),
        lambda n: G.mse_loss(X, Y, expect_grad=n),
        lambda n: G.huber_loss(X, Y, delta=n),
        lambda n: G.cross_entropy(X, CLASSES, label_smoothing=n, z_loss=n, softcap=n),
        lambda n: G.distillation_loss(X, Y, temperature=n),
        lambda n: G.ppo_policy_loss(X, Y, -X, clip=n, return_stats=True).loss,
        lambda n: G.quantile_loss(X, Y, n),
        lambda n: G.supcon_loss(X, CLASSES % 2, n),
    ],
)
def test_another_number_stays_on_the_fast_path(call):
    # These come first, since a new key empties a table that other tests have filled.
    with gpuloss.backend("torch"):
        wanted = {number: call(number) for number in (0.1, 0.35)}
    remembered(call, 0.2)
    with without_checks():
        for number, want in wanted.items():
            torch.testing.assert_close(call(number), want)


def test_a_number_that_takes_another_branch():
    for beta in (0.2, 0.2, 0.3, 0.0, 0.9, 0.5, 1.0, 0.8, 0.0, 0.2):
        with gpuloss.backend("torch"):
            want = G.js_divergence(X, Y, beta), G.smooth_l1_loss(X, Y, beta=beta)
        got = G.js_divergence(X, Y, beta), G.smooth_l1_loss(X, Y, beta=beta)
        torch.testing.assert_close(got, want)
    for beta in (-0.5, 1.5, torch.nan):
        with pytest.raises(ValueError, match="beta must be"):
            G.js_divergence(X, Y, beta)
    for dim in (0, 0, 0, 1, 1, 0):
        assert G.js_divergence(X, Y, dim=dim, reduction="none").shape == X.sum(dim).shape


@pytest.mark.parametrize(
    "is_odd",
    [
        lambda x, _: not x.is_contiguous(),
        lambda x, _: x.stride(0) == 1,
        lambda x, _: hasattr(x, "tag"),
        lambda x, _: isinstance(x, torch.nn.Parameter),
        lambda x, _: x[0, 1] != X[0, 1],
        lambda x, _: not torch.equal(x, X),
        lambda _, n: math.floor(n) == 7,
        lambda _, n: n in (6.0, 7.0),
    ],
)
def test_a_check_that_reads_more_than_the_key_is_never_skipped(is_odd):
    @public
    def checked_loss(x, n):
        if is_odd(x, n):
            raise ValueError("odd")
        return run(MSE, (x, x), (), MEAN, {})

    for _ in range(4):
        checked_loss(X, 1.0)
    odd = Y.t().contiguous().t()
    odd.tag = True
    odd = odd if is_odd(odd, 7.0) else torch.nn.Parameter(X, requires_grad=False)
    with pytest.raises(ValueError, match="odd"):
        checked_loss(odd, 7.0)


@cases()
def test_checks_read_no_setting_that_the_key_lacks(case, device):
    """Stand-ins guard what is read of the arguments, and this what is read of torch."""
    called = set()

    def note(_frame, event, function):
        if event == "c_call" and (function.__module__ or "").startswith("torch"):
            called.add(function.__name__)

    arguments, keywords = case.arguments(case.inputs((7, 12), torch.bfloat16, device))
    keywords["reduction"] = "sum"  # a mean of KL warns, and so is never remembered
    with torch.autocast(device.type, enabled=not case.has("checked")):
        sys.setprofile(note)
        try:
            found = shortcuts._rehearse(inspect.unwrap(case.function), arguments, keywords)
        finally:
            sys.setprofile(None)
    in_the_key = {"is_grad_enabled", "get_default_dtype", "is_autocast_enabled"}
    in_the_key |= {"get_autocast_dtype", "_has_torch_function", "_is_torch_function_mode_enabled"}
    assert found
    assert called <= in_the_key | {"promote_types"}


def test_one_tensor_in_two_places_is_not_remembered():
    x, y = torch.randn(2, 11)
    assert remembered(G.l1_loss, x, x) == 0
    torch.testing.assert_close(G.l1_loss(x, y), F.l1_loss(x, y))


def test_a_tensor_that_serves_as_a_number_is_read_again():
    x, y = torch.rand(5), -torch.ones(5)
    for margin in (1.0, 2.0, 3.0):
        got = G.hinge_embedding_loss(x, y, torch.tensor(margin))
        torch.testing.assert_close(got, F.hinge_embedding_loss(x, y, margin))


@pytest.mark.parametrize("keywords", [{}, {"reduce": True}], ids=str)
def test_warnings_repeat(keywords):
    x, y = torch.rand(2, 5)
    for _ in range(4):
        with pytest.warns(UserWarning, match="size"):
            G.kl_div(x, y, **keywords)


def test_settings_of_the_thread_are_followed(device):
    x, y, weight = torch.rand(3, 6, device=device).bfloat16()
    weight, counts = weight.requires_grad_(), torch.ones(6, dtype=torch.int64, device=device)
    for _ in range(3):
        assert G.mse_loss(x, y).dtype == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16):
            assert G.mse_loss(x, y).dtype == torch.float32
        with torch.no_grad():
            G.binary_cross_entropy(x, y, weight)
        with pytest.raises(RuntimeError, match="not differentiable"):
            G.binary_cross_entropy(x, y, weight)
        assert ran_in_the_core(G.value_loss(weight, y))
        with gpuloss.backend("torch"):
            assert not ran_in_the_core(G.value_loss(weight, y))
    for dtype in (torch.float64, torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert G.poisson_nll_loss(counts, counts + 1).dtype == dtype
