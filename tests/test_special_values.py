"""NaN, infinities, ties and overflow."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import assert_accurate, assert_same_bits, leaves, value_and_gradients
from table import BY_NAME, cases

import gpuloss
from gpuloss import functional as G

INF, NAN = math.inf, math.nan


@pytest.fixture
def tensor(device):
    return lambda data, dtype=torch.float32: torch.tensor(data, dtype=dtype, device=device)


@pytest.fixture(params=["kernel", "reference"])
def gradients(request):
    """Value and gradients of the sum, from the kernels or from what double backward uses."""

    def compute(function, *inputs, **options):
        inputs = leaves(inputs)
        value = function(*inputs, reduction="none", **options)
        graph = request.param == "reference"
        found = torch.autograd.grad(value.sum(), inputs, create_graph=graph)
        return [x.tolist() for x in (value, *found)]

    return compute


@cases("pointwise", "rowwise")
@pytest.mark.parametrize("which", [0, 1])
def test_nan_reaches_its_own_term_only(case, which, device):
    for column in range(12):
        inputs = case.inputs(device=device)
        want = case(*inputs, reduction="none")
        inputs[which][3, column] = NAN
        want[(3, column)[: want.dim()]] = NAN
        torch.testing.assert_close(case(*inputs, reduction="none"), want, equal_nan=True)
        assert case(*inputs).isnan()


def test_hinge_other_labels_take_both_terms(tensor, gradients):
    found = gradients(G.hinge_embedding_loss, tensor([0.25, 0.25, 3.0]), tensor([0.0, -2.0, 0.5]))
    assert found == [[1.0, 1.0, 3.0], [0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]


def test_hinge_at_the_margin_and_at_infinity(tensor, gradients):
    x, y = tensor([0.1, INF, -INF]), tensor([-1.0, -1.0, 1.0])
    value, by_input, _ = gradients(G.hinge_embedding_loss, x, y, margin=0.1)
    assert (value, by_input) == ([0.0, 0.0, -INF], [-1.0, 0.0, 1.0])


def test_poisson_zero_count_cancels_an_infinite_log_rate(tensor, gradients):
    assert gradients(G.poisson_nll_loss, tensor([-INF]), tensor([0.0])) == [[0.0], [0.0], [INF]]
    found = gradients(G.poisson_nll_loss, tensor([0.0]), tensor([0.0]), log_input=False, eps=0)
    assert found == [[0.0], [1.0], [INF]]


def test_poisson_stirling_does_not_leak_into_small_counts(tensor, gradients):
    found = gradients(G.poisson_nll_loss, tensor([0.0, 0.0]), tensor([0.0, 1.0]), full=True)
    assert found == [[1.0, 1.0], [1.0, 0.0], [0.0, 0.0]]


def test_poisson_negative_rate_is_nan(tensor):
    assert G.poisson_nll_loss(tensor([-2.0]), tensor([1.0]), log_input=False).isnan()


@pytest.mark.parametrize(
    ("name", "large", "dtype"),
    [
        ("value", 400.0, torch.float16),
        ("value", 1e20, torch.float32),
        ("value", 1e20, torch.bfloat16),
        ("poisson", 12.0, torch.float16),
        ("poisson", 91.0, torch.float32),
    ],
)
@pytest.mark.parametrize("size", [4096, 4099])
def test_one_term_overflows_but_the_mean_does_not(name, large, dtype, size, device):
    case = BY_NAME[name]
    inputs = case.inputs((size,), dtype, device)
    inputs[0][-2] = large
    mask = torch.arange(size, device=device) % 5 != 0
    assert all(result.isfinite().all() for result in assert_accurate(case, inputs, mask=mask))


def test_the_sum_overflows_but_the_mean_does_not(device):
    x = torch.full((5000,), 3e38, device=device)
    torch.testing.assert_close(G.hinge_embedding_loss(x, torch.ones_like(x)), x[0])


def test_half_gradient_is_scaled_before_it_is_rounded(device):
    x = torch.full((1 << 20,), 0.01, dtype=torch.float16, device=device, requires_grad=True)
    (G.value_loss(x, torch.zeros_like(x)) * 65536).backward()
    torch.testing.assert_close(x.grad, x.detach() / 8, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_survives_a_round_trip(dtype, device):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    ones = torch.ones_like(halves)
    assert_same_bits([G.hinge_embedding_loss(halves, ones, reduction="none")], [halves])
    finite = halves[halves.isfinite()].float()
    between = torch.cat([finite * (1 + 2**-11), finite * (1 + 2**-8), finite * 1.3])
    got = G.hinge_embedding_loss(between, between.new_ones(()), reduction="none", out_dtype=dtype)
    assert_same_bits([got], [between.to(dtype)])


@pytest.mark.parametrize("width", [7, 512, 20000])
def test_chi_square_of_equal_logits_is_exactly_zero(width, device):
    x = torch.randn(5, width, device=device) * 4
    assert all(x.eq(0).all() for x in value_and_gradients(G.chi_square_divergence, [x, x.clone()]))


@pytest.mark.parametrize("scale", [1e-2, 5, 30])
@pytest.mark.parametrize("width", [10, 4096, 32000])
def test_chi_square_from_flat_to_peaked(scale, width, device):
    case = BY_NAME["chi_square"]
    assert_accurate(case, [x * scale for x in case.inputs((64, width), device=device)])


@pytest.mark.parametrize("width", [8, 40001])
def test_chi_square_with_classes_ruled_out(width, device):
    case = BY_NAME["chi_square"]
    inputs = case.inputs((4, width), device=device)
    for x in inputs:
        x[:, :-5] = -INF
    assert_accurate(case, inputs, reduction="none")
    inputs[0][1] = -INF
    assert case(*inputs, reduction="none").isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("width", [40, 1024, 2048, 16384, 40001])
@pytest.mark.parametrize("offset", [-3000, 0, 3000])
def test_chi_square_finds_the_largest_logit_of_either_sign(width, offset, device):
    """Any other reference overflows or underflows every exponential."""
    case = BY_NAME["chi_square"]
    inputs = case.inputs((9, width), device=device)
    leading = (torch.rand(9, width).argsort(1) < 4).to(device)
    inputs = [torch.where(leading, x, x - 500) + offset for x in inputs]
    assert_accurate(case, inputs, reduction="none")


def test_chi_square_of_huge_logits(tensor):
    got = G.chi_square_divergence(tensor([[3e9, 3e9, 0.0]]), tensor([[-3e38] * 3]))
    torch.testing.assert_close(got, tensor(0.5))


@pytest.mark.parametrize("eps", [1e-8, 1e-3])
def test_chi_square_eps(eps, tensor):
    got = G.chi_square_divergence(tensor([[0.0, 0.0]]), tensor([[0.0, -INF]]), eps)
    torch.testing.assert_close(got, tensor(0.25 / (1 + eps) + 0.25 / eps))


@pytest.mark.parametrize(("eps", "logit"), [(1e-30, -110), (1e-20, -90), (1e-15, -88)])
def test_chi_square_gradient_where_q_underflows_float32(eps, logit, tensor):
    inputs = [tensor([[0.0, 1.0, 0.0]]), tensor([[1.0, 0.0, logit]])]
    p, q = (x.double().requires_grad_() for x in inputs)
    ((p.softmax(1) - q.softmax(1)) ** 2 / (q.softmax(1) + eps)).sum().backward()
    *_, by_q = value_and_gradients(G.chi_square_divergence, inputs, eps=eps)
    torch.testing.assert_close(by_q, 1.75 * q.grad.float())


@pytest.mark.parametrize("mode", ["native", "torch"])
def test_chi_square_without_eps(mode, tensor):
    p, q = tensor([[0.0, -60.0, -INF]]), tensor([[0.0, -121.0, -INF]])
    with gpuloss.backend(mode):
        value, by_p, by_q = value_and_gradients(G.chi_square_divergence, [p, q], eps=0)
    torch.testing.assert_close(value, tensor(math.e))
    torch.testing.assert_close(by_p, 1.75 * math.e * tensor([[-2.0, 2.0, 0.0]]))
    torch.testing.assert_close(by_q, 1.75 * math.e * tensor([[1.0, -1.0, 0.0]]))


def test_legacy_reduction_arguments(device):
    x, y = BY_NAME["hinge"].inputs(device=device)
    for name in ["hinge_embedding_loss", "poisson_nll_loss"]:
        for legacy in [{"size_average": False}, {"reduce": False}]:
            with pytest.warns(UserWarning, match="size_average"):
                got, want = (getattr(space, name)(x, y, **legacy) for space in (G, F))
            torch.testing.assert_close(got, want)
