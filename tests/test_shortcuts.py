"""A repeated call skips the checks in Python, but never where they would say something else."""

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, ran_in_the_core
from table import cases

import gpuloss
from gpuloss import _checks
from gpuloss import functional as G


@cases()
def test_a_repeated_call_reads_its_own_tensors(case, device):
    for _ in range(3):
        mask = torch.rand(case.term_shape(), device=device) < 0.8
        divisor = torch.rand((), device=device) + 1
        assert_accurate(case, case.inputs(device=device), mask=mask, divisor=divisor, floor=1e-5)


def test_a_repeated_call_skips_the_checks(monkeypatch):
    x, y = torch.randn(2, 9)
    want = G.huber_loss(target=y, input=x)
    monkeypatch.setattr(_checks, "tensors", None)
    assert G.huber_loss(target=y, input=x) == want
    with pytest.raises(TypeError, match="not callable"):
        G.huber_loss(target=y, input=x, delta=0.123)


def test_one_tensor_in_two_places_is_not_remembered():
    x, y = torch.randn(2, 11)
    assert G.l1_loss(x, x) == 0
    torch.testing.assert_close(G.l1_loss(x, y), F.l1_loss(x, y))


def test_a_tensor_that_serves_as_a_number_is_read_again():
    x, y = torch.rand(5), -torch.ones(5)
    for margin in (1.0, 3.0):
        got = G.hinge_embedding_loss(x, y, torch.tensor(margin))
        torch.testing.assert_close(got, F.hinge_embedding_loss(x, y, margin))


@pytest.mark.parametrize("keywords", [{}, {"reduce": True}], ids=str)
def test_warnings_repeat(keywords):
    x, y = torch.rand(2, 5)
    for _ in range(3):
        with pytest.warns(UserWarning, match="size"):
            G.kl_div(x, y, **keywords)


def test_settings_of_the_thread_are_followed(device):
    x, y, weight = torch.rand(3, 6, device=device).bfloat16()
    weight, counts = weight.requires_grad_(), torch.ones(6, dtype=torch.int64, device=device)
    for _ in range(2):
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
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        assert G.poisson_nll_loss(counts, counts + 1).dtype == dtype
