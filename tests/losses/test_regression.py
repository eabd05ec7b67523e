"""What the table does not cover of the log-cosh and quantile losses."""

import mpmath
import pytest
import torch
from compare import modes, value_and_gradients
from sklearn.metrics import mean_pinball_loss

import gpuloss
from gpuloss import functional as G


@modes
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1.5e-6), (torch.float64, 1e-14)])
def test_log_cosh_of_tiny_and_huge_differences(mode, dtype, bound, device):
    sizes = torch.cat([torch.logspace(-15, 30, 91), torch.linspace(0.01, 3, 300)])
    x = torch.cat([sizes, -sizes]).to(device, dtype).requires_grad_()
    with gpuloss.backend(mode):
        terms = G.log_cosh_loss(x, torch.zeros_like(x), reduction="none")
    (slopes,) = torch.autograd.grad(terms.sum(), x)
    with mpmath.workdps(60):
        want = [[float(mpmath.log(mpmath.cosh(d))), float(mpmath.tanh(d))] for d in x.tolist()]
    got = torch.stack([terms.detach(), slopes], 1).cpu().double()
    torch.testing.assert_close(got, torch.tensor(want, dtype=torch.float64), rtol=bound, atol=0)


@modes
@pytest.mark.parametrize("quantile", [0, 1e-6, 0.3, 1 - 1e-6, 1])
@pytest.mark.parametrize("shift", [-10, 0, 10])
def test_quantile_is_scikit_learns(mode, quantile, shift, device):
    x, y = torch.randn(50) + shift, torch.randn(50)
    with gpuloss.backend(mode):
        got = G.quantile_loss(x.to(device), y.to(device), quantile)
    want = mean_pinball_loss(y.double(), x.double(), alpha=quantile)
    assert got.item() == pytest.approx(want, rel=1e-6, abs=0)


@modes
def test_quantile_at_its_kink(mode, device):
    x = torch.ones(1, device=device)
    with gpuloss.backend(mode):
        _, by_input, by_target = value_and_gradients(G.quantile_loss, [x, x], quantile=0.75)
    assert by_input == -by_target == 1.75 * -0.25


@modes
@pytest.mark.parametrize("quantile", [-0.1, 1.5, torch.nan])
def test_a_quantile_out_of_range(mode, quantile):
    with gpuloss.backend(mode), pytest.raises(ValueError, match="quantile must be from 0 to 1"):
        G.quantile_loss(torch.ones(2), torch.ones(2), quantile)


@pytest.mark.parametrize("function", [G.log_cosh_loss, G.quantile_loss])
def test_shapes_pair_and_never_broadcast(function):
    x, y, mask = torch.randn(6, 1), torch.randn(6), torch.arange(6) < 4
    terms = function(x, y, reduction="none", mask=mask)
    assert torch.equal(terms[:, 0], function(x[:, 0], y, reduction="none") * mask)
    with pytest.raises(ValueError, match="only by axes of size 1"):
        function(x.expand(6, 6), y)
