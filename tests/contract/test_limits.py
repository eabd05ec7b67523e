"""Each limit in docs/losses.md is refused by name. Expanded inputs take no memory, so a call that
began its work would not end."""

import pytest
import torch

import gpuloss
from gpuloss import functional as G


@pytest.fixture
def expanded(device):
    return lambda *shape: torch.ones((), device=device).expand(shape)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (G.mse_loss, [(2**27, 2**27 + 1)] * 2, r"more than 2\^54 elements"),
        (G.poisson_nll_loss, [(2**28, 1), (1, 2**28)], r"more than 2\^54 elements"),
        (G.js_divergence, [(2**52, 5)] * 2, r"more than 2\^54 elements"),
        (G.fast_ap_loss, [(2**28 + 1, 2**10), (2**28 + 1,)], r"limit of 2\^28"),
        (G.info_nce_loss, [(2**10, 2**28 + 1)] * 2, r"limit of 2\^28"),
        (G.linear_distillation_loss, [(2**28, 1), (2**28, 1)] * 2, r"more than 2\^54 elements"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_sizes(function, shapes, message, trained, expanded):
    first, *rest = (expanded(*shape) for shape in shapes)
    with pytest.raises(RuntimeError, match=message):
        function(first.requires_grad_(trained), *rest)


def test_bins(device):
    x, labels = torch.randn(9, 4, device=device), torch.arange(9) % 3
    assert G.fast_ap_loss(x, labels, 1024).isfinite()
    with pytest.raises(gpuloss.UnsupportedError, match="num_bins is past the limit of 1024"):
        G.fast_ap_loss(x, labels, 10**9)


def test_as_many_axes_as_torch_allows(device):
    x = torch.randn(3, *[1] * 62, 5, device=device)
    torch.testing.assert_close(G.mse_loss(x, x * 0), x.flatten().square().mean())


@pytest.mark.parametrize("temperature", [9e-19, 2e18])
def test_temperatures(temperature, expanded):
    with pytest.raises(ValueError, match="temperature must be positive, from 1e-18 to 1e18"):
        G.js_divergence(expanded(2, 2), expanded(2, 2), temperature=temperature)


@pytest.mark.parametrize("temperature", [1e-18, 1e18])
def test_the_core_takes_the_extreme_temperatures(temperature, expanded):
    assert G.js_divergence(expanded(2, 2), expanded(2, 2), temperature=temperature) == 0
